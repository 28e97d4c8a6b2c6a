//! Images from registries and archives. The layers are made by tar, and all other forms by skopeo.

use std::fs;
use std::path::Path;
use std::process::Command;

use berm_harness::{
    Client, Cluster, Setup, bash, column, free_address, microvm_driver, output_of, refusal_of,
    start_registry, text,
};
use serde_json::json;

/// Leaves `lower.tar`, a root with only a static BusyBox, and the two-layer image `oci:layout:v1`.
pub fn sample_images() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    bash(folder.path(), include_str!("images.sh"));
    folder
}

/// Requires that a sandbox of `image` sees the two layers of the sample image merged.
#[track_caller]
fn require_merged(berm: &Client, image: &str) {
    let environment = berm.environment_with(json!({ "name": "x", "image": image }));
    // Shows which files are left, a file's owner, mode, links and time, and the image's variables and PATH.
    let script = "cd /data; find . ! -path './many/*' | sort | xargs; stat -c '%u:%g %a %h %Y' owned; cat replaced link twin
        ls many | wc -l; cat many/*777; echo \"$GREETING\"; tool; command -v bash git || echo bare";
    let expected = ". ./link ./many ./opaque ./opaque/new ./owned ./replaced ./twin\n\
        1234:5678 4750 2 1000000000\nupper\nupper\nmine\n900\n777\nhello = world\nfrom the path\nbare";
    assert_eq!(environment.sh(script), expected);
}

fn import(berm: &Cluster, name: &str, file: &Path) -> berm_harness::Reply {
    berm.request("PUT", &format!("/v1/images/{name}"))
        .body("application/octet-stream", fs::read(file).unwrap())
        .send()
}

#[test]
fn a_pull_honours_layers_whiteouts_owners_and_variables() {
    let berm = Setup::containers().start();
    let folder = sample_images();
    let address = free_address();
    // The bcrypt hash of `secret`.
    let users = "me:$2b$04$157RIrOuoAZp53ZsdQTYveVTA4PDIcR9JjvzADfKP5JTjHf4Na0Fu\n";
    fs::write(folder.path().join("users"), users).unwrap();
    let config = json!({
        "version": "0.1",
        "storage": { "filesystem": { "rootdirectory": folder.path().join("registry") } },
        "http": { "addr": address.to_string() },
        "auth": { "htpasswd": { "realm": "test", "path": folder.path().join("users") } },
    });
    let registry = start_registry(folder.path(), &config);
    for format in ["oci", "v2s2"] {
        let target = format!("docker://{address}/team/tool:{format}");
        let push = format!(
            "skopeo copy -q -f {format} --dest-tls-verify=false --dest-creds me:secret oci:layout:v1 {target}"
        );
        bash(folder.path(), &push);
    }

    let pull = |tag: &str, password| {
        let reference = format!("{address}/team/tool:{tag}");
        let body = json!({ "name": "tool", "reference": reference, "username": "me", "password": password });
        berm.post("/v1/images", body)
    };
    let image = pull("oci", "secret").key("k").send().data(201);
    require_merged(&berm, "tool");
    assert!(pull("absent", "secret").send().error(422, "image_refused").contains("no such image"));
    assert!(pull("oci", "wrong").send().error(422, "image_refused").contains("uthorized"));
    let mut cli =
        berm.berm(&["image", "pull", "twin", &format!("{address}/team/tool:v2s2"), "--username", "me"]);
    assert_eq!(output_of(cli.env("BERM_REGISTRY_PASSWORD", "secret")), text(&image["digest"]));

    // Pushes the tag `padded`, whose config is padded with 5 MB of spaces. The script uses curl,
    // because skopeo would refuse such an image too.
    let padding = r#"send() { curl -sSf --noproxy '*' -u me:secret "$@"; }
        printf '%5000000s' | cat config.json - >padded; digest=sha256:$(sha256sum <padded | cut -c1-64)
        send -T padded "$(send -X POST -w '%header{location}' $url/blobs/uploads/)&digest=$digest"
        type=$(jq -r .mediaType manifest.json)
        send -H "Accept: $type" $url/manifests/oci | jq --arg it $digest '.config.digest = $it' >padded
        send -T padded -H "Content-Type: $type" $url/manifests/padded"#;
    bash(folder.path(), &format!("url=http://{address}/v2/team/tool; {padding}"));
    assert!(pull("padded", "secret").send().error(422, "image_refused").contains("over 4 MiB"));

    // With the registry gone, a retry still gets its answer, and a new pull fails.
    drop(registry);
    assert_eq!(pull("oci", "secret").key("k").send().data(201), image);
    assert!(pull("oci", "secret").send().error(422, "image_refused").contains("cannot pull"));
}

#[test]
fn every_form_of_archive_gives_the_same_image() {
    let berm = Setup::containers().start();
    let folder = sample_images();
    let script = "skopeo copy -q oci:layout:v1 docker-archive:docker.tar:tool:v1; gzip -k docker.tar
        skopeo copy -q --dest-compress-format zstd --dest-compress docker-archive:docker.tar oci-archive:oci.tar; xz -0k oci.tar
        tar -C layout --zstd -cf layout.tar.zst .";
    bash(folder.path(), script);
    let digest = import(&berm, "tool", &folder.path().join("docker.tar")).data(201)["digest"].take();
    require_merged(&berm, "tool");
    for file in ["docker.tar.gz", "oci.tar", "oci.tar.xz", "layout.tar.zst"] {
        assert_eq!(import(&berm, "other", &folder.path().join(file)).data(201)["digest"], digest, "{file}");
    }
    let mut piped = berm.berm(&["image", "import", "piped", "-"]);
    let archive = fs::File::open(folder.path().join("oci.tar")).unwrap();
    assert_eq!(output_of(piped.stdin(archive)), text(&digest));
    let stored = berm.folder().join("stored.erofs");
    berm.download_image(text(&digest), &stored);
    output_of(Command::new("fsck.erofs").arg("--extract").arg(stored));
}

#[test]
fn a_microvm_runs_diffs_and_forks_in_an_image_without_git_or_glibc() {
    let berm = Setup::new(&microvm_driver()).start();
    let folder = sample_images();
    import(&berm, "bare", &folder.path().join("lower.tar")).expect(201);
    let environment = berm.environment_with(json!({ "name": "x", "image": "bare" }));
    let run = environment.run("echo a >a; echo '*.log' >.gitignore; touch b.log; echo c >/data/c");
    assert_eq!(column(&run["diff"]["files"], "path"), [".gitignore", "a"]);

    // A sandbox keeps its image, whatever becomes of the name.
    berm.request("DELETE", "/v1/images/bare").send().data(200);
    berm.get("/v1/images/bare").error(404, "not_found");
    assert_eq!(environment.fork().sh("cat a /data/c; ls /lib 2>/dev/null; true"), "a\nc");
}

#[test]
fn a_bad_archive_is_refused_with_its_cause_and_leaves_nothing() {
    let berm = Setup::containers().workers(0).set("IMAGE_LIMIT_MIB", 8).start();
    let folder = sample_images();
    // Makes the bad archives: with a path outside the root, too large, cut short, no archive at all,
    // with a changed blob, and for another architecture.
    let script = "touch x; tar -Pcf escape.tar --transform 's|^|../|' x; head -c 9M /dev/zero >zeroes; tar -czf bomb.tar.gz zeroes
        tar -cf large.tar zeroes; tar -cf - lower/bin/busybox | head -c 100000 >cut.tar; gzip <lower.tar | head -c -4 >cut.tar.gz; head -c 512 lower.tar >boundary.tar
        seq 999 >text; : >empty
        cp -r layout forged; for blob in forged/blobs/sha256/*; do sed -i s/upper/UPPER/ $blob; done; tar -C forged -cf forged.tar .
        cp -r layout arm; sed -i s/amd64/arm64/ arm/blobs/sha256/*; tar -C arm -cf arm.tar .";
    bash(folder.path(), script);
    for (file, status, cause) in [
        ("escape.tar", 422, "\"../x\": it would escape the root"),
        ("bomb.tar.gz", 413, "limit of 8 MiB"),
        ("cut.tar", 422, "ends too soon"),
        ("cut.tar.gz", 422, "damaged at its end"),
        ("boundary.tar", 422, "ends too soon"),
        ("upper.tar", 422, "neither bash nor /bin/sh"),
        ("text", 422, "not a tar archive"),
        ("empty", 422, "not a tar archive"),
        ("forged.tar", 422, "does not match its digest"),
        ("arm.tar", 422, "linux/arm64"),
    ] {
        let refusal = import(&berm, "bad", &folder.path().join(file)).expect(status);
        let message = &refusal["error"]["message"];
        assert!(text(message).contains(cause), "{file}: {message}");
    }
    let message = refusal_of(berm.berm(&["image", "import", "bad"]).arg(folder.path().join("large.tar")));
    assert!(message.contains("limit of 8 MiB"));
    import(&berm, "Not%20a%20name", &folder.path().join("empty")).error(400, "invalid_request");

    let stranger = berm.stranger();
    let pull = json!({ "name": "x", "reference": "127.0.0.1:1/x" });
    assert!(stranger.post("/v1/images", pull).send().error(422, "image_refused").contains("not public"));
    stranger.request("DELETE", "/v1/images/default").send().error(404, "not_found");
    berm.request("DELETE", "/v1/images/default").send().error(400, "invalid_request");
    assert_eq!(column(&stranger.get("/v1/images").data(200), "name"), ["default"]);
}

#[test]
fn the_default_image_has_what_runtimes_take_for_granted() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    for (script, expected) in [
        (". /etc/os-release; echo $ID $VERSION_ID", "debian 13"),
        ("TZ=Asia/Tokyo date -d @0 +%H; TZ=US/Pacific date -d @0 +%H", "09\n16"),
        (
            r#"python -c 'import socket, zoneinfo; print(socket.getservbyname("http"), zoneinfo.ZoneInfo("UTC"))'"#,
            "80 UTC",
        ),
        ("pip --version | cut -c1-3; pip config list | grep -c break-system", "pip\n1"),
        // The least that Vite 8 takes.
        ("printf '%s\\n' v20.19.0 $(node --version) | sort --version-sort | head -1", "v20.19.0"),
        ("grep -cE '^deb https?://[^@]* trixie(-security)? main$' /etc/apt/sources.list", "2"),
    ] {
        assert_eq!(environment.sh(script), expected);
    }
}
