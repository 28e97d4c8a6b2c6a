#!/usr/bin/env bash
# Sourced by the other scripts: names and installs what this machine lacks.

# What running berm takes, as Debian and Ubuntu name it.
packages=(ca-certificates curl e2fsprogs jq kmod mmdebstrap postgresql qemu-system-x86 runc uidmap xfsprogs xz-utils zstd)

require_root() {
  if [ "$(id -u)" != 0 ]; then
    echo "This uses the container driver, which needs root: sudo -E env \"PATH=\$PATH\" $0" >&2
    exit 1
  fi
}

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "berm builds its guests with apt and mmdebstrap, so it needs Debian or Ubuntu." >&2
    exit 1
  fi
  local package missing=() as_root=()
  for package in "${packages[@]}" "$@"; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  # The package lists also tell which Debian mirror this host uses, and may never have been fetched.
  if [ ${#missing[@]} -gt 0 ] || [ -z "$(apt-get indextargets 'Created-By: Packages')" ]; then
    "${as_root[@]}" apt-get update -qq
  fi
  if [ ${#missing[@]} -gt 0 ]; then
    echo "Installing ${missing[*]}"
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
  fi
}

# Installs all that building berm takes. The build gets the console's libraries with npm.
install_rust() {
  install_packages gcc libc6-dev
  command -v npm >/dev/null || install_packages npm
  PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
  local needed found
  needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  found=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
  if printf '%s\n' "$needed" "$found" | sort --version-sort --check=quiet; then
    return
  fi
  echo "Installing Rust $needed with rustup"
  if ! command -v rustup >/dev/null; then
    curl --proto '=https' -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain none
  fi
  rustup toolchain install "$needed" --profile default
  PATH="$(dirname "$(rustup which --toolchain "$needed" cargo)"):$PATH"
}

# Prints the binary's path.
build_release() {
  install_rust >&2 && cargo build --release --locked --package berm && realpath "${CARGO_TARGET_DIR:-target}/release/berm"
}

# Puts in the folder $1 what tests need and Debian does not package.
install_test_tools() {
  mkdir -p "$1"
  if [ ! -e "$1/schemathesis" ] || [ ! -e "$1/python/bin/openapi-python-client" ]; then
    python3 -m venv "$1/python"
    "$1/python/bin/pip" install --quiet schemathesis==4.32.5 openapi-python-client==0.29.1
    ln -sf python/bin/schemathesis "$1"
  fi
  install_s3_server "$1"
  install_e2b_sdks "$1"
  install_buildah "$1"
}

# The judge of builds is Debian 13's buildah, because that of Debian 12 knows no here-documents. It runs in a root
# of its own, which shares only the host's devices and temporary folder.
install_buildah() {
  local root work
  mkdir -p "$1"
  root=$(realpath "$1")/buildah-root
  [ ! -e "$1/buildah" ] || return 0
  work=$(mktemp -d)
  chmod 755 "$work"
  cp ops/images/debian-13-keys.asc "$work"
  rm -rf "$root"
  env --chdir "$work" bash "$PWD/ops/images/debian.sh"
  mmdebstrap --quiet --variant=extract --include=base-files,buildah,netavark --aptopt="$work/apt.conf" --keyring="$work/keys.gpg" \
    trixie "$root" - <"$work/sources.list"
  rm -r "$work"
  printf 'root:x:0:0::/root:/bin/sh\n' >"$root/etc/passwd"
  touch "$root"/etc/{hosts,resolv.conf}
  install tests/harness/buildah "$1"
}

# Usage: install_from_conda_forge PREFIX PACKAGE...
install_from_conda_forge() {
  if ! command -v micromamba >/dev/null; then
    echo "This needs ${*:2}. Install micromamba, which gets that from conda-forge." >&2
    exit 1
  fi
  micromamba create --quiet --yes --prefix "$(realpath "$1")" --channel conda-forge "${@:2}"
}

# The SDKs need a newer Python and a newer Node than Debian 12 has.
install_e2b_sdks() {
  mkdir -p "$1"
  [ -e "$1/runtimes/bin/uv" ] || install_from_conda_forge "$1/runtimes" python=3.12 nodejs=22 uv
  install_python_packages "$1" current
  install_python_packages "$1" older
}

# Puts the packages that tests/e2b/$2.txt lists in the folder $1/e2b-$2.
install_python_packages() {
  "$1/runtimes/bin/uv" venv --quiet --allow-existing --python "$1/runtimes/bin/python" "$1/e2b-$2"
  "$1/runtimes/bin/uv" pip sync --quiet --python "$1/e2b-$2" "tests/e2b/$2.txt"
}

install_s3_server() {
  mkdir -p "$1"
  if [ ! -e "$1/weed" ] && ! command -v weed >/dev/null; then
    install_from_conda_forge "$1/conda" seaweedfs=4.18
    ln -sf conda/bin/weed "$1"
  fi
}
