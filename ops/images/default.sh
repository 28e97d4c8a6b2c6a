#!/usr/bin/env bash
# Usage: default.sh OUT WORK
# Builds the default image as the tarball OUT, from the host distribution's package sources.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin" LC_ALL=C
out=$1
cd "$2"

packages=bash,ca-certificates,curl,git,less,libnss-myhostname,nodejs,npm,procps,python3,python3-venv
# shellcheck source=/dev/null
. /etc/os-release

# Only the distribution's own repositories: those of other vendors have no place in the image.
# shellcheck disable=SC2016 # apt expands these fields
apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' "Origin: ${ID^}" |
  sort -u >sources.list
if [ ! -s sources.list ]; then
  echo "the package lists name no ${ID^} repository; run 'apt-get update'" >&2
  exit 1
fi
apt-config dump | grep -E '^Acquire::(https?::Proxy|Check-)' >apt.conf || true

# From its archive, each program maps the locale as one file and not as twelve.
# The last hook removes what came from this host, so that no sandbox sees it.
# shellcheck disable=SC2016 # mmdebstrap passes the root as $1
mmdebstrap --format=tar --variant=apt --include="$packages" --aptopt=apt.conf \
  --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
  --customize-hook='chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash editor' \
  --customize-hook='chroot "$1" useradd --uid 1001 --gid editor --home-dir /home/editor server' \
  --customize-hook='chroot "$1" localedef --add-to-archive /usr/lib/locale/C.utf8' \
  --customize-hook='printf "[user]\nname = berm\nemail = berm@localhost\n[safe]\ndirectory = *\n" >"$1/etc/gitconfig"' \
  --customize-hook='cd "$1/etc" && rm -f apt/apt.conf.d/99mmdebstrap hostname resolv.conf && echo sandbox >hostname && : >resolv.conf && printf "127.0.0.1 localhost\n::1 localhost\n" >hosts' \
  "$VERSION_CODENAME" - - <sources.list >"$out"
