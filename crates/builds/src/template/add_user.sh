#!/bin/sh
# Adds a user with a home folder. The user that E2B's programs expect, `user`, also gets sudo without a password.
# This edits the files itself, because many images have no `useradd`.
set -eu
name=${1:-user}

if ! cut -d: -f1 /etc/passwd 2>/dev/null | grep -qxF -- "$name"; then
  case $name in
    '' | [.-]* | *[!A-Za-z0-9._-]*) echo "'$name' is no name for a user" && exit 1 ;;
  esac
  id=1000
  while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do
    id=$((id + 1))
  done
  shell=/bin/bash
  [ -x "$shell" ] || shell=/bin/sh
  mkdir -p /etc "/home/$name"
  echo "$name:x:$id:$id::/home/$name:$shell" >>/etc/passwd
  echo "$name:x:$id:" >>/etc/group
  [ ! -e /etc/shadow ] || echo "$name:*:::::::" >>/etc/shadow
  [ ! -e /etc/gshadow ] || echo "$name:!::" >>/etc/gshadow
  [ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$name"
  chown -R "$id:$id" "/home/$name"
fi
[ "$name" = user ] || exit 0

mkdir -p /etc/sudoers.d
# Without `!fqdn`, sudo would look up the host name at each call.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# Programs install packages there without sudo, as with `npm install --global`.
for folder in /usr/local /usr/local/*/; do
  [ ! -d "$folder" ] || chown user "$folder"
done
