# The image of the preset `claude-code`.
FROM default
ARG VERSION=2.1.358
# For a mirror of npm's registry: its URL, and any private authority that signed its certificate.
ARG NPM_CONFIG_REGISTRY
COPY certificates.pem /tmp/ca.pem
# This package is the program that `@anthropic-ai/claude-code` installs on Linux.
RUN NODE_EXTRA_CA_CERTS=/tmp/ca.pem npm install --global --ignore-scripts --cache /tmp/npm \
        --no-audit --no-fund --no-update-notifier "@anthropic-ai/claude-code-linux-x64@$VERSION" \
    && ln -s "$(npm root --global)/@anthropic-ai/claude-code-linux-x64/claude" /usr/local/bin/ \
    && rm -r /tmp/ca.pem /tmp/npm
