#!/usr/bin/env bash
# Unpacks Debian's kernel into the new folder `out` in the current folder, after debian.sh: `vmlinux`,
# in `modules/` what a guest needs to reach its disks and its worker, numbered in loading order, and in
# `on-demand/` the modules that a guest loads when they are first used.
# Two arguments name another meta package and other modules.
set -euo pipefail
meta=${1:-linux-image-cloud-amd64}
read -ra modules <<<"${2:-virtio_mmio virtio_pci virtio_blk virtio_console vmw_vsock_virtio_transport ext4 erofs overlay}"

# apt gets a root of its own, so that it neither reads nor changes the host's package lists.
mkdir -p apt/etc/apt/{apt.conf.d,preferences.d,trusted.gpg.d} apt/var/lib/{apt/lists/partial,dpkg} apt/var/cache/apt
: >apt/var/lib/dpkg/status
cp sources.list apt/etc/apt
cp keys.gpg apt/etc/apt/trusted.gpg.d
cat apt.conf - >apt/own.conf <<CONF
Dir "$PWD/apt";
Dir::State::status "$PWD/apt/var/lib/dpkg/status";
APT::Architecture "amd64";
APT::Sandbox::User "$(id -un)";
APT::Update::Error-Mode "any";
Acquire::Languages "none";
CONF
export APT_CONFIG=$PWD/apt/own.conf
apt-get -qq update

image=$(apt-cache depends "$meta" | awk '$1 == "Depends:" && $2 ~ /^linux-image-[0-9]/ { print $2 }')
release=${image#linux-image-}
echo "downloading $image"
apt-get -qq download "$image"
dpkg-deb -x ./*.deb root
[ -e root/lib ] || ln -s usr/lib root/lib

# Booting the ELF inside the bzImage spares the guest from decompressing it. The offsets are
# those of the x86 boot protocol; the payload's last four bytes are its size, not data.
echo "unpacking $release"
mkdir -p out/modules
bzimage=$(find root -type f -name 'vmlinuz*' -print -quit)
field() { od -An -tu"$2" -j "$(($1))" -N "$2" "$bzimage"; }
start=$((($(field 0x1f1 1) + 1) * 512 + $(field 0x248 4)))
length=$(($(field 0x24c 4) - 4))
dd if="$bzimage" bs=1M iflag=skip_bytes,count_bytes skip="$start" count="$length" status=none | zstd -dq >out/vmlinux

depmod -b root "$release"
modprobe -C /dev/null -d root -S "$release" --show-depends -a "${modules[@]}" >needed
order=10
awk '$1 == "insmod" && !seen[$2]++ { print $2 }' needed | while read -r module; do
  name=$(basename "$module")
  zstd -dqcf "$module" >"out/modules/$order-${name%%.*}.ko"
  order=$((order + 1))
done

# What Docker, VPNs and filesystem images need. Each line of `index` has a name by which the kernel asks
# for a module, and then the files to load for that name, in order.
mkdir out/on-demand
on_demand=(binfmt_misc dummy inet_diag ipvlan loop macvlan sch_netem squashfs tcp_diag tun udp_diag unix_diag veth vxlan
  wireguard xfrm_user)
while read -r module; do
  on_demand+=("${module%%.*}")
done < <(find "root/lib/modules/$release/kernel/net"/{bridge,netfilter,ipv4/netfilter,ipv6/netfilter} \
  -name ipvs -prune -o -name '*.ko*' -printf '%f\n' | sort)
for module in "${on_demand[@]}"; do
  mapfile -t files < <(modprobe -C /dev/null -d root -S "$release" --show-depends "$module" | awk '$1 == "insmod" { print $2 }')
  [ ${#files[@]} -gt 0 ] || continue
  cp --force "${files[@]}" out/on-demand
  for name in "$module" $(modinfo --field alias "${files[-1]}" | grep -v '[*?]'); do
    echo "${name//-/_} ${files[*]##*/}"
  done
done >out/on-demand/index
