# The image of the preset `opencode`.
FROM default
# opencode would otherwise download ripgrep for its first search.
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends ripgrep \
    && apt-get clean
ARG VERSION=1.19.5
ARG PLUGIN_VERSION=1.19.3
# For a mirror of npm's registry: its URL, and any private authority that signed its certificate.
ARG NPM_CONFIG_REGISTRY
COPY certificates.pem /tmp/ca.pem
RUN <<'END'
set -e
export NODE_EXTRA_CA_CERTS=/tmp/ca.pem
options='--ignore-scripts --cache /tmp/npm --no-audit --no-fund --no-update-notifier'
# This package is the program that `opencode-ai` installs on a CPU without AVX2, so the image suits every worker.
npm install $options --global "opencode-linux-x64-baseline@$VERSION"
ln -s "$(npm root --global)/opencode-linux-x64-baseline/bin/opencode" /usr/local/bin/
# opencode would otherwise download this library when it starts.
npm install $options --prefix /home/editor/.config/opencode --save-exact "@opencode-ai/plugin@$PLUGIN_VERSION"
chown -R editor: /home/editor/.config
rm -r /tmp/ca.pem /tmp/npm
END
