#!/usr/bin/env bash
# Fills the current folder with the files that the Dockerfiles in `dockerfiles` copy.
set -eu
mkdir -p tree/{inner,private,empty} archives logs node_modules/left-out packed/bin
echo text >file.txt
echo space >'with space.txt'
echo dropped >secret.env
printf '#!/bin/sh\n' >script.sh
chmod 751 script.sh
ln -s file.txt link-to-file
echo deep >tree/inner/deep.txt
echo hidden >tree/.hidden
echo key >tree/private/key
chmod 600 tree/private/key
chmod 700 tree/private
ln -s inner/deep.txt tree/link
ln -s /nowhere tree/dangling
chown -R 3000:3000 tree
touch logs/{a,keep}.log tree/inner/b.log node_modules/left-out/index.js

echo packed >packed/bin/tool
chmod 4755 packed/bin/tool
ln packed/bin/tool packed/twin
tar -C packed --owner 12 --group 34 -cf archives/plain.tar bin twin
tar -C packed -czf archives/packed.tar.gz bin
tar -cJf archives/other.tar.xz script.sh
gzip <file.txt >archives/not-an-archive.gz
rm -r packed

printf '%s\n' '# Comments are skipped.' node_modules '*.env' '**/*.log' '!logs/keep.log' >.dockerignore
