#!/usr/bin/env bash
# Builds the default image as the tarball `out` in the current folder, after debian.sh.
set -euo pipefail

tools=adduser,bash,bzip2,ca-certificates,curl,file,git,iproute2,less,openssh-client,passwd,patch,procps,sudo,unzip,xz-utils
runtimes=nodejs,npm,python-is-python3,python3,python3-pip,python3-venv
# Time zones, and the names of ports and of file types.
data=media-types,netbase,tzdata,tzdata-legacy

read -rd '' CUSTOMIZE <<'END' || true
set -eu
useradd --create-home --uid 1000 --shell /bin/bash editor
useradd --uid 1001 --gid editor --home-dir /home/editor server
# From its archive, each program maps the locale as one file and not as twelve.
localedef --add-to-archive /usr/lib/locale/C.utf8
cd /etc
printf '[user]\nname = berm\nemail = berm@localhost\n[safe]\ndirectory = *\n' >gitconfig
# The whole system is the user's, so `pip install` needs no virtual environment.
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >pip.conf
# Nothing of the host stays: its name, its resolver, its proxy, or the password of its mirror.
rm -f apt/apt.conf.d/99mmdebstrap hostname resolv.conf
sed -i -E 's|://[^/]*@|://|' apt/sources.list
echo sandbox >hostname
: >resolv.conf
printf '127.0.0.1 localhost\n::1 localhost\n' >hosts
END
export CUSTOMIZE

# Without root, mmdebstrap works as a user who cannot enter this folder.
keys=$(mktemp --tmpdir berm-keys-XXXXXXXX.gpg)
trap 'rm -f "$keys"' EXIT
install -m 644 keys.gpg "$keys"

# shellcheck disable=SC2016,SC2154 # mmdebstrap passes the root as $1, and debian.sh sets the suite
mmdebstrap --format=tar --variant=apt --include="$tools,$runtimes,$data" \
  --aptopt=apt.conf --keyring="$keys" \
  --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
  --customize-hook='chroot "$1" sh -c "$CUSTOMIZE"' \
  "$suite" - - <sources.list >out
