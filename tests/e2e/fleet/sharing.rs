//! What the processes of a fleet have in common, and how they reach it.

use std::process::Command;
use std::sync::mpsc;

use berm_harness::{Bucket, Environment, Fate, Setup, Tap, bash, refusal_of, text, wait_until};
use rustix::process::Signal;

#[test]
fn processes_that_share_only_postgres_and_a_bucket_serve_each_others_work() {
    let bucket = Bucket::start();
    let cache = tempfile::tempdir().unwrap();
    let mut berm = bucket.behind(Setup::containers().with_small_image()).start();
    std::fs::remove_dir_all(berm.folder().join("store")).unwrap();
    berm.start_scheduler("second-scheduler");
    let second_api = berm.start_api("second-api");
    let environment = berm.environment();

    // The file and the Run's output are both past the size at which an object is sent in parts.
    let content = berm_types::id::random_text(1000).repeat(12_000);
    environment.request("PUT", "/files/large").body("text/plain", content.clone()).send().expect(200);
    let run = environment.run("cat large");
    berm.stop_worker(1);

    berm.set("CACHE_DIR", cache.path().display());
    berm.start_worker(2);
    let source = Environment { client: second_api.clone(), ..environment };
    let child = source.fork();
    let file = child.request("GET", "/files/large").header("Accept", "application/octet-stream").send();
    assert!(file.bytes == content.as_bytes());
    let output = second_api.get(&format!("/v1/runs/{}/output", text(&run["id"])));
    assert!(output.bytes == content.as_bytes());
    assert!(!berm.folder().join("store").exists());

    for (name, value, cause) in [
        ("AWS_SECRET_ACCESS_KEY", "wrong", "403"),
        ("BERM_STORE_URL", "s3://berm/other", "is not the store"),
        ("BERM_STORE_URL", "berm/fleet", "s3://bucket/prefix"),
    ] {
        let message = refusal_of(berm.berm(&["scheduler"]).env(name, value));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_worker_is_called_only_over_tls_and_only_by_a_holder_of_the_master_key() {
    let berm = Setup::containers().start();
    let app = berm.app();
    app.write("telltale", b"content").send().expect(200);
    let address = berm.database.sql("SELECT address FROM workers").remove(0);
    // Route calls to the worker through a tap that records what the caller sends.
    let tap = Tap::before(address.parse().unwrap());
    let (sender, pieces) = mpsc::channel();
    tap.on_pieces(move |piece| {
        let recorded = sender.send(piece.to_vec());
        if recorded.is_ok() { Fate::Pass } else { Fate::Cut }
    });
    berm.database.sql(&format!("UPDATE workers SET address = '{}'", tap.address));
    assert_eq!(app.bytes("telltale"), b"content");
    let sent = pieces.try_iter().collect::<Vec<_>>().concat();
    // A TLS handshake record starts with these two bytes.
    assert!(sent.starts_with(&[22, 3]));
    assert!(!String::from_utf8_lossy(&sent).contains("telltale"));

    bash(
        berm.folder(),
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=berm.invalid -keyout own.pem -out own.pem 2>&1",
    );
    // The worker refuses a caller with no certificate, and a caller with a self-signed certificate.
    for login in [&[][..], &["-cert", "own.pem"]] {
        let mut stranger = Command::new("openssl");
        stranger.args(["s_client", "-ign_eof", "-connect", &address]).args(login).current_dir(berm.folder());
        let printed = stranger.output().unwrap();
        assert!(!printed.status.success(), "{printed:?}");
        assert!(String::from_utf8_lossy(&printed.stderr).contains("alert"), "{printed:?}");
    }
}

#[test]
fn postgres_is_reached_over_tls_with_its_certificate_checked() {
    let mut berm = Setup::containers().workers(0).expecting(&["Postgres is away"]).start();
    // Makes two authorities, `ca` and `other`, and turns on TLS in Postgres with a certificate from `ca`.
    let script = "certify() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \"$@\" 2>&1; }
        for name in ca other; do certify -subj /CN=$name -keyout $name.key -out $name.pem; done; cd postgres/cluster
        certify -subj /CN=db -CA ../../ca.pem -CAkey ../../ca.key -keyout server.key -out server.crt \
            -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1
        chown --reference=. server.*; echo 'ssl = on' >>postgresql.conf";
    bash(berm.folder(), script);
    berm.database.stop();
    berm.database.start();
    let url = |authority| {
        format!(
            "{}?sslmode=verify-full&sslrootcert={}/{authority}.pem",
            berm.database.url(),
            berm.folder().display()
        )
    };
    let right = url("ca");
    let wrong = url("other");
    let message = refusal_of(berm.berm(&["api"]).env("BERM_DATABASE_URL", wrong));
    assert!(message.contains("certificate"));
    berm.set("DATABASE_URL", right);
    berm.start_worker(1);
    assert_eq!(berm.app().sh("echo hi"), "hi");
}

#[test]
fn a_copy_of_a_workers_folder_never_works_beside_it() {
    let mut berm = Setup::containers().lease(3).expecting(&["lapsed", "is lost"]).start();
    let app = berm.app();
    app.sh("echo first >f");
    app.commit("First");
    bash(berm.folder(), "mkdir worker-2; cp worker-1/id worker-2");
    let mut twin = berm.berm(&["worker", "--worker-dir"]);
    assert!(refusal_of(twin.arg(berm.worker_folder(2))).contains("another worker is running as"));

    // Once worker 1 is silent, the copy takes over, for good.
    berm.end("scheduler", Signal::TERM);
    berm.worker(1).pid.signal(Signal::STOP);
    berm.start_worker(2);
    berm.start_scheduler("scheduler");
    wait_until("the restart", || app.events().last().unwrap() == "running:recovery");
    berm.worker(1).pid.signal(Signal::CONT);
    let job = app.command("echo second >>f").queue();
    berm.worker(1).await_entry("this worker was deleted, or another");
    assert_eq!(app.sh("cat f"), "first\nsecond");
    assert!(!berm.worker(1).log().contains(&job));
    wait_until("the first to end", || !berm.worker(1).pid.is_alive());
    berm.kill_worker(1);
}
