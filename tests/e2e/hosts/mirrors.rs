//! Which Debian mirror a guest is built from, and so has in its own `sources.list`.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use berm_harness::{Process, bash, free_address, source, wait_until};

/// `old` serves only the host's own release. `new` and its security archive also serve Debian 13.
const ARCHIVES: &str = r#"
    release() {
        mkdir -p $1/dists/$2/main/binary-amd64; cd $1/dists/$2
        printf 'Package: a\nVersion: 1\nArchitecture: all\n' >main/binary-amd64/Packages
        printf 'Origin: %s\nLabel: %s\nSuite: %s\nDate: %s\nSHA256:\n %s %s main/binary-amd64/Packages\n' "$4" $3 $2 "$(date -Ru)" \
            $(sha256sum <main/binary-amd64/Packages | cut -c1-64) $(wc -c <main/binary-amd64/Packages) >Release
        cd - >/dev/null
    }
    release old bookworm Debian Debian; release new bookworm Debian Debian; release other noble Ubuntu Ubuntu
    release new-security bookworm-security Debian-Security Debian
    for suite in new/dists/trixie new-security/dists/trixie-security; do mkdir $suite; echo signed >$suite/InRelease; done"#;

#[test]
fn guests_name_a_mirror_that_they_can_use_however_the_host_names_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let address = free_address();
    bash(&folder, ARCHIVES);
    let mut serve = Command::new("busybox");
    serve.args(["httpd", "-f", "-p", &address.to_string()]).current_dir(&folder);
    let _server = Process::start(serve, &folder.path().join("log"));
    wait_until("the mirror", || TcpStream::connect(address).is_ok());

    let url = format!("http://{address}");
    let here = folder.path().display();
    // Gives apt a private root with `host_sources`, runs the image recipe with `setting` as
    // `BERM_DEBIAN_MIRROR`, and returns the `sources.list` that the recipe writes for the guest.
    let chosen = |host_sources: &str, setting: &str| {
        fs::write(folder.path().join("host.list"), host_sources).unwrap();
        let script = format!(
            r#"rm -rf host; mkdir -p host/etc/apt host/var/lib/apt/lists/partial; cp host.list host/etc/apt/sources.list
            printf '%s\n' 'Dir "{here}/host";' 'APT::Sandbox::User "root";' 'Acquire::http::Proxy "DIRECT";' >host.conf
            export APT_CONFIG={here}/host.conf BERM_DEBIAN_MIRROR={setting}
            apt-get -qq update
            cp {recipes:?}/debian-13-keys.asc .; bash {recipes:?}/debian.sh; cat sources.list"#,
            recipes = source("ops/images")
        );
        bash(&folder, &script)
    };
    let expected = format!("deb {url}/new trixie main\ndeb {url}/new-security trixie-security main");
    let security = format!("deb [trusted=yes] {url}/new-security bookworm-security main");

    // The host names a mirror that has Debian 13.
    let direct = format!("deb [trusted=yes] {url}/new bookworm main\n{security}");
    assert_eq!(chosen(&direct, ""), expected);

    // The host has a list of mirrors, and the first mirror lacks Debian 13.
    let mirrors = format!("# Nearest first\n{url}/old/\tpriority:1\n{url}/new/\n");
    fs::write(folder.path().join("mirrors"), mirrors).unwrap();
    let listed = format!("deb [trusted=yes] mirror+file://{here}/mirrors bookworm main\n{security}");
    assert_eq!(chosen(&listed, ""), expected);

    // The host runs Ubuntu, so the setting names the mirror.
    let ubuntu = format!("deb [trusted=yes] {url}/other noble main");
    assert_eq!(chosen(&ubuntu, &format!("{url}/new/")), expected);
}
