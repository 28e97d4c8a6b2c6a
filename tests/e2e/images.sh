#!/usr/bin/env bash
# Builds a two-layer image in the OCI layout `layout`, in the current folder.
set -eu
mkdir -p lower/{bin,opt/bin,data/{opaque/old,removed,many}} upper/data/opaque layout/blobs/sha256
cp "$(command -v busybox)" lower/bin
for applet in $(busybox --list); do [ -e "lower/bin/$applet" ] || ln -s busybox "lower/bin/$applet"; done
printf '#!/bin/sh\necho from the path\n' >lower/opt/bin/tool
chmod +x lower/opt/bin/tool
(
  cd lower/data
  touch gone removed/file
  echo lower >replaced
  echo mine >owned
  chown 1234:5678 owned
  chmod 4750 owned
  touch -d @1000000000 owned
  ln owned twin
  ln -s replaced link
  for number in {1..900}; do echo "$number" >"many/a-name-that-fills-blocks-$number"; done
)
(
  cd upper/data
  touch .wh.gone .wh.removed opaque/.wh..wh..opq opaque/new
  echo upper >replaced
)
tar -C lower -cf lower.tar .
tar -C upper -cf upper.tar data

digest() { echo "sha256:$(sha256sum <"$1" | cut -c1-64)"; }
# Stores a file as a blob, and prints its descriptor.
blob() {
  cp "$1" "layout/blobs/$(digest "$1" | tr : /)"
  echo "{\"mediaType\": \"application/vnd.oci.image.$2\", \"digest\": \"$(digest "$1")\", \"size\": $(wc -c <"$1")}"
}
gzip -k lower.tar
cat >config.json <<JSON
{"architecture": "amd64", "os": "linux", "config": {"Env": ["PATH=/opt/bin:/bin", "GREETING=hello = world"]},
 "rootfs": {"type": "layers", "diff_ids": ["$(digest lower.tar)", "$(digest upper.tar)"]}}
JSON
cat >manifest.json <<JSON
{"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "config": $(blob config.json config.v1+json),
 "layers": [$(blob lower.tar.gz layer.v1.tar+gzip), $(blob upper.tar layer.v1.tar)]}
JSON
blob manifest.json manifest.v1+json |
  jq '{schemaVersion: 2, manifests: [. + {annotations: {"org.opencontainers.image.ref.name": "v1"}}]}' >layout/index.json
echo '{"imageLayoutVersion": "1.0.0"}' >layout/oci-layout
