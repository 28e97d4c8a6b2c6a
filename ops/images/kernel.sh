#!/usr/bin/env bash
# Usage: kernel.sh OUT WORK [PACKAGES MODULES]
# Unpacks the distribution's kernel for virtual machines into the new folder OUT: `vmlinux`, and
# in `modules/` what the guest needs to reach its disks and its worker, numbered in loading order.
# Another kernel is named by a list of meta packages, of which the first that exists is taken.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin" LC_ALL=C
out=$1
cd "$2"
read -ra metas <<<"${3:-linux-image-6.12-cloud-amd64 linux-image-cloud-amd64 linux-image-virtual}"
read -ra modules <<<"${4:-virtio_mmio virtio_pci virtio_blk virtio_console vmw_vsock_virtio_transport ext4 erofs overlay}"

depends() { apt-cache depends "$1" 2>/dev/null | awk -v want="$2" '$1 == "Depends:" && $2 ~ want { print $2; exit }'; }

image=
for meta in "${metas[@]}"; do
  image=$(depends "$meta" '^linux-image-[0-9]' || true)
  [ -z "$image" ] || break
done
if [ -z "$image" ]; then
  echo "the package lists offer no kernel for virtual machines; run 'apt-get update'" >&2
  exit 1
fi
release=${image#linux-image-}

# Some releases keep the kernel's files in further packages.
packages=("$image")
for part in binary base modules modules-extra; do
  if apt-cache show "linux-$part-$release" 2>/dev/null | grep '^Filename:' >/dev/null; then
    packages+=("linux-$part-$release")
  fi
done
echo "downloading ${packages[*]}"
apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${packages[@]}"
for deb in ./*.deb; do dpkg-deb -x "$deb" root; done
[ -e root/lib ] || ln -s usr/lib root/lib

# Booting the ELF inside the bzImage spares the guest from decompressing it. The offsets are
# those of the x86 boot protocol; the payload's last four bytes are its size, not data.
echo "unpacking $release"
mkdir -p "$out/modules"
bzimage=$(find root -type f -name 'vmlinuz*' -print -quit)
field() { od -An -tu"$2" -j "$(($1))" -N "$2" "$bzimage"; }
start=$((($(field 0x1f1 1) + 1) * 512 + $(field 0x248 4)))
length=$(($(field 0x24c 4) - 4))
dd if="$bzimage" bs=1M iflag=skip_bytes,count_bytes skip="$start" count="$length" status=none | zstd -dq >"$out/vmlinux"

depmod -b root "$release"
modprobe -C /dev/null -d root -S "$release" --show-depends -a "${modules[@]}" >needed
order=10
awk '$1 == "insmod" && !seen[$2]++ { print $2 }' needed | while read -r module; do
  name=$(basename "$module")
  zstd -dqcf "$module" >"$out/modules/$order-${name%%.*}.ko"
  order=$((order + 1))
done
