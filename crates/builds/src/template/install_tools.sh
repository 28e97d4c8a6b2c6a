#!/bin/sh
# Installs the programs that E2B's SDKs and their users take for granted, if the image lacks any. Only Bash is
# essential, so the build goes on without the others.
missing=
for program in bash sudo curl git ss ps; do
  command -v "$program" >/dev/null || missing="$missing $program"
done

if [ -n "$missing" ]; then
  echo "The image lacks:$missing"
  if command -v apt-get >/dev/null; then
    apt-get -qq -o Acquire::Retries=0 update &&
      DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends bash sudo curl ca-certificates git iproute2 procps
  elif command -v apk >/dev/null; then
    apk add --quiet --no-cache bash sudo curl git iproute2 procps
  elif command -v dnf >/dev/null; then
    dnf --quiet --assumeyes install bash sudo git iproute procps-ng
  else
    false
  fi || echo 'They could not be installed.'
fi

if [ ! -x /bin/bash ]; then
  echo "E2B's SDKs need /bin/bash, which the image does not have."
  exit 1
fi
