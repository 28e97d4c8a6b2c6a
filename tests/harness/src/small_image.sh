#!/usr/bin/env bash
# Writes `small.tar` in the current folder: a root filesystem with this host's Bash, Git and a few tools.
set -euo pipefail
mkdir -p root/{etc,home/editor,root,run,tmp,usr/bin,var/tmp}
ln -s usr/bin root/bin
ln -s bash root/usr/bin/sh
for program in basename bash cat cp env find git grep head ls mkdir mktemp mv rm sed seq sha1sum sleep sync tee tr; do
  mapfile -t libraries < <(ldd "/usr/bin/$program" | grep -o '/[^ ]*')
  cp --dereference --parents "/usr/bin/$program" "${libraries[@]}" root
done
cp --recursive --parents /usr/share/git-core/templates root

printf 'root:x:0:0::/root:/bin/bash\neditor:x:1000:1000::/home/editor:/bin/bash\n' >root/etc/passwd
printf '[safe]\ndirectory = *\n' >root/etc/gitconfig
chown 1000:1000 root/home/editor
chmod 1777 root/tmp root/var/tmp
tar --directory root --create --file small.tar .
rm -r root
