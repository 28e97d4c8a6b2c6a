//! `berm dev`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use berm_harness::{Dev, output_of, refusal_of, wait_for};
use rustix::process::Signal;

#[test]
fn it_prints_a_command_that_works_and_keeps_all_work_across_a_signal() {
    let folder = tempfile::Builder::new().prefix("a 'folder' é").tempdir().unwrap();
    let start = || Dev::start(Dev::command(folder.path(), "auto"), folder.path());
    let dev = start();
    let log = dev.process.log();
    assert!(
        log.contains(&format!("berm is ready at {}", dev.url)) && log.contains("The driver is "),
        "{log}"
    );
    assert!(!log.contains("The driver is container"));
    let example: Vec<_> = log.lines().filter(|line| line.starts_with("  api")).collect();
    assert!(output_of(Command::new("bash").arg("-c").arg(example.join("\n"))).contains("GNU/Linux"));
    assert_eq!(fs::metadata(folder.path().join("client.json")).unwrap().permissions().mode() & 0o777, 0o600);

    let app = dev.app();
    app.sh("echo kept >file");
    let token = dev.token.clone();
    dev.end(Signal::INT);

    let dev = start();
    assert_eq!(dev.token, token);
    assert_eq!(berm_harness::App { client: dev.clone(), ..app }.sh("cat file"), "kept");
    dev.end(Signal::TERM);
}

#[test]
fn it_restarts_any_process_that_dies_and_is_alone_in_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let dev = Dev::start(Dev::command(folder.path(), "container"), folder.path());
    let second = refusal_of(&mut Dev::command(folder.path(), "container"));
    assert!(second.contains("another `berm dev` is already using"), "{second}");

    let app = dev.app();
    app.sh("echo kept >file");
    app.stop();
    for (program, signal) in [
        ("berm api", Signal::KILL),
        ("berm scheduler", Signal::KILL),
        ("berm worker", Signal::KILL),
        ("/postgres ", Signal::QUIT),
    ] {
        let find =
            || dev.process.pid.children().into_iter().find(|child| child.command_line().contains(program));
        let old = find().unwrap();
        old.signal(signal);
        wait_for(program, || find().filter(|new| *new != old));
    }
    berm_harness::wait_until("Postgres to answer", || dev.get("/readyz").status == 200);
    assert_eq!(dev.job_ended(&app.command("cat file").queue())["result"]["output"], "kept\n");
    dev.end(Signal::TERM);
}

#[test]
fn what_is_missing_or_taken_gives_one_clear_message() {
    let (folder, empty) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let dev = |driver| Dev::command(folder.path(), driver);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();

    let message = refusal_of(dev("container").args(["--listen", &address]));
    assert!(
        message.contains(&format!("cannot listen on {address}")) && message.contains("in use"),
        "{message}"
    );
    let message = refusal_of(dev("container").env("BERM_POSTGRES_BIN", empty.path()));
    assert!(message.contains("Postgres is missing") && message.contains("ops/up"), "{message}");
    let message = refusal_of(dev("qemu").env("PATH", empty.path()));
    assert!(
        message.contains("qemu-system-x86_64 is not installed") && message.contains("ops/up"),
        "{message}"
    );
}
