#!/usr/bin/env bash
# The start of each recipe. It finds mirrors of Debian 13, from which guests are built whatever the
# host runs. The current folder must hold debian-13-keys.asc, and gets:
#   sources.list    the repositories, for apt and mmdebstrap
#   apt.conf        the host's settings for reaching them
#   keys.gpg        Debian's signing keys, which the keyrings of older hosts lack
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin" LC_ALL=C
suite=trixie

# Prints the URLs of the host's own Debian repositories that have the label $1.
host_mirrors() {
  local uri list
  # shellcheck disable=SC2016 # apt expands this field
  apt-get indextargets --format '$(REPO_URI)' 'Created-By: Packages' 'Origin: Debian' "Label: $1" | uniq |
    while read -r uri; do
      case $uri in
      # A file that lists mirrors, one on each line, as Debian's cloud images have it.
      mirror+file:*)
        list=${uri#mirror+file:}
        awk '/^https?:/ { print $1 }' "${list%/}"
        ;;
      http://* | https://*) echo "$uri" ;;
      esac
    done
}

# Prints the first of the URLs on standard input that serves the suite $1.
first_serving() {
  local url
  while read -r url; do
    rm -f InRelease
    if /usr/lib/apt/apt-helper -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=1 \
      download-file "${url%/}/dists/$1/InRelease" "$PWD/InRelease" >download.log 2>&1; then
      echo "${url%/}"
      return
    fi
  done
  echo "no mirror serves Debian's $1; name one in BERM_DEBIAN_MIRROR. The last one tried:" >&2
  grep -m1 -A1 '^Err' download.log >&2 || cat download.log >&2
  return 1
}

if [ -n "${BERM_DEBIAN_MIRROR:-}" ]; then
  mirrors=$BERM_DEBIAN_MIRROR
  security_mirrors=${BERM_DEBIAN_MIRROR%/}-security
else
  mirrors=$(host_mirrors Debian && echo http://deb.debian.org/debian)
  security_mirrors=
fi
security_mirrors+=$(echo && host_mirrors Debian-Security && echo http://security.debian.org/debian-security)
mirror=$(first_serving $suite <<<"$mirrors")
security_mirror=$(grep . <<<"$security_mirrors" | first_serving $suite-security)

printf 'deb %s main\n' "$mirror $suite" "$security_mirror $suite-security" >sources.list
apt-config dump | grep -E '^Acquire::(https?::Proxy|Check-)' >apt.conf || true
# The lines between the armor's blank line and its checksum are the keys, in Base64.
sed -e '1,/^$/d' -e '/^=/,$d' debian-13-keys.asc | base64 -d >keys.gpg
