#!/usr/bin/env bash
# Writes the folder `base`, from which buildah makes a small base image.
set -eu
mkdir -p base/root/{bin,etc,home/ada,root,tmp,usr/local,data/{folder,renamed}}
cd base/root
cp "$(command -v busybox)" bin
for applet in $(busybox --list); do [ -e "bin/$applet" ] || ln -s busybox "bin/$applet"; done
printf 'root:x:0:0::/root:/bin/sh\nada:x:1500:1500::/home/ada:/bin/sh\n' >etc/passwd
printf 'root:x:0:\nstaff:x:50:ada\nada:x:1500:\n' >etc/group
echo old | tee data/file data/folder/old data/renamed/file >/dev/null
chmod 1777 tmp
printf 'FROM scratch\nCOPY root /\nENV FROM_BASE=base\nCMD ["/bin/sh"]\n' >../Dockerfile
