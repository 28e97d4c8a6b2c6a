# The image of the preset `codex`.
FROM default
ARG VERSION=0.177.4
# For a mirror of npm's registry: its URL, and any private authority that signed its certificate.
ARG NPM_CONFIG_REGISTRY
COPY certificates.pem /tmp/ca.pem
RUN NODE_EXTRA_CA_CERTS=/tmp/ca.pem npm install --global --ignore-scripts --cache /tmp/npm \
        --no-audit --no-fund --no-update-notifier "@openai/codex@$VERSION" \
    && rm -r /tmp/ca.pem /tmp/npm
