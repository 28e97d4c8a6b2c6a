#!/bin/sh
# Adds the user that E2B's programs expect: `user`, with a home folder and sudo without a password. This edits
# the files itself, because many images have no `useradd`.
set -eu

if ! grep -qs '^user:' /etc/passwd; then
  id=1000
  while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do
    id=$((id + 1))
  done
  shell=/bin/bash
  [ -x "$shell" ] || shell=/bin/sh
  mkdir -p /etc /home/user
  echo "user:x:$id:$id::/home/user:$shell" >>/etc/passwd
  echo "user:x:$id:" >>/etc/group
  [ ! -e /etc/shadow ] || echo 'user:*:::::::' >>/etc/shadow
  [ ! -e /etc/gshadow ] || echo 'user:!::' >>/etc/gshadow
  [ ! -d /etc/skel ] || cp -R /etc/skel/. /home/user
  chown -R "$id:$id" /home/user
fi

mkdir -p /etc/sudoers.d
# Without `!fqdn`, sudo would look up the host name at each call.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# Programs install packages there without sudo, as with `npm install --global`.
for folder in /usr/local /usr/local/*/; do
  [ ! -d "$folder" ] || chown user "$folder"
done
