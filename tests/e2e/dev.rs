//! `berm dev`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use berm_harness::{Dev, Setup, berm, binary, output_of, refusal_of, wait_for};
use rustix::process::Signal;

use crate::cli::User;
use crate::counter::Counter;

#[test]
fn it_prints_a_command_that_works_and_keeps_all_work_across_a_signal() {
    let folder = tempfile::Builder::new().prefix("a 'folder' é").tempdir().unwrap();
    let start = || Dev::start(Dev::command(folder.path(), "auto"), folder.path());
    let dev = start();
    let log = dev.process.log();
    assert!(log.contains(&format!("berm is ready at {}", dev.url)), "{log}");
    assert!(log.contains("The driver is "), "{log}");
    assert!(!log.contains("The driver is container"));
    assert!(log.contains(&format!("{}/console#token={}\n", dev.url, dev.token)));
    assert!(dev.try_its_example().contains("GNU/Linux"));
    let client_file = fs::metadata(folder.path().join("client.json")).unwrap();
    assert_eq!(client_file.permissions().mode() & 0o777, 0o600);

    let app = dev.app();
    app.sh("echo kept >file");
    let token = dev.token.clone();
    dev.end(Signal::INT);

    let dev = start();
    assert_eq!(dev.token, token);
    let same_app = berm_harness::App { client: dev.clone(), ..app };
    assert_eq!(same_app.sh("cat file"), "kept");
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
    let job = app.command("cat file").queue();
    assert_eq!(dev.job_ended(&job)["result"]["output"], "kept\n");
    dev.end(Signal::TERM);
}

#[test]
fn what_is_missing_or_taken_gives_one_clear_message() {
    let folder = tempfile::tempdir().unwrap();
    let empty = tempfile::tempdir().unwrap();
    let dev = |driver| Dev::command(folder.path(), driver);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();

    let message = refusal_of(dev("container").args(["--listen", &address]));
    assert!(message.contains(&format!("cannot listen on {address}")), "{message}");
    assert!(message.contains("in use"), "{message}");
    let message = refusal_of(dev("container").env("BERM_POSTGRES_BIN", empty.path()));
    assert!(message.contains("Postgres is missing") && message.contains("ops/up"), "{message}");
    let message = refusal_of(dev("qemu").env("PATH", empty.path()));
    assert!(message.contains("qemu-system-x86_64 is not installed"), "{message}");
    assert!(message.contains("ops/up"), "{message}");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_qemu_that_no_longer_boots_fails_the_doctor_and_auto_does_not_take_the_container() {
    let folder = tempfile::tempdir().unwrap();
    let programs = tempfile::tempdir().unwrap();
    fs::set_permissions(&programs, fs::Permissions::from_mode(0o755)).unwrap();
    // Installs a fake QEMU that tells its version, and runs `script` when asked to emulate (`tcg`).
    let emulate_by = |script: &str| {
        let qemu = programs.path().join("qemu-system-x86_64");
        let cases = format!("--version) echo QEMU emulator version 7.0.0;; *tcg*) {script};;");
        fs::write(&qemu, format!("#!/bin/sh\ncase \"$*\" in {cases} esac")).unwrap();
        fs::set_permissions(&qemu, fs::Permissions::from_mode(0o755)).unwrap();
    };
    let path = format!("{}:{}", programs.path().display(), std::env::var("PATH").unwrap());
    let variables = [("PATH", &*path), ("BERM_CLOUD_HYPERVISOR", "/nonexistent")];
    let doctor = || {
        let output =
            berm().arg("doctor").arg("--data-dir").arg(folder.path()).envs(variables).output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };

    emulate_by(r#"exec /usr/bin/qemu-system-x86_64 "$@""#);
    let (code, report) = doctor();
    assert!(code == Some(0) && report.contains("qemu: MicroVMs are emulated"), "{report}");

    emulate_by("echo its firmware is missing");
    // With the earlier pass in the cache, and without.
    for (code, report) in [doctor(), doctor()] {
        assert!(code == Some(1) && report.contains("Cure: reinstall"), "{report}");
    }
    let message = refusal_of(Dev::command(folder.path(), "auto").envs(variables));
    assert!(message.contains("emulated trial guest") && message.contains("firmware is missing"), "{message}");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn an_ordinary_user_runs_it_with_qemu() {
    let home = tempfile::tempdir().unwrap();
    let user = 65_534; // nobody

    // Building the kernel and the image again would take minutes, and the checkout may be private.
    drop(Setup::new("qemu").start());
    let cache = std::env::var("BERM_CACHE_DIR").unwrap_or("/var/cache/berm".into());
    let copy = format!(
        "mkdir cache; cp -a '{cache}'/{{kernels,images}} cache; cp {:?} berm; chown -R {user} .",
        binary()
    );
    output_of(Command::new("bash").args(["-ec", &copy]).current_dir(&home));
    let mut command = Command::new(home.path().join("berm"));
    command.uid(user).gid(user).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home.path());
    command.args([
        "dev",
        "--driver",
        "qemu",
        "--listen",
        "127.0.0.1:0",
        "--hibernate-seconds",
        "1",
        "--cache-dir",
    ]);
    command.arg(home.path().join("cache"));

    let dev = Dev::start(command, &home.path().join(".local/share/berm"));
    let counter = Counter::start(&dev);
    counter.await_hibernation();
    counter.require_counting();
    counter.environment.fork().sh("test -s count");
    dev.end(Signal::INT);
}

#[test]
fn the_manuals_examples_print_what_they_say() {
    let folder = tempfile::tempdir().unwrap();
    let dev = Dev::start(Dev::command(folder.path(), "container"), folder.path());
    let for_users = [
        "cli",
        "clients",
        "apps",
        "files",
        "environments",
        "batches",
        "evaluations",
        "processes",
        "network",
        "deploying",
        "api",
        "accounts",
        "events",
    ];
    let mut pages = vec!["README.md".to_owned(), "docs/tutorial.md".to_owned()];
    pages.extend(for_users.map(|name| format!("docs/users/{name}.md")));
    for page in pages {
        let text = fs::read_to_string(berm_harness::source(&page)).unwrap();
        let user = User::new(&dev);
        berm_harness::run_examples(&text, "# → ", user.bash().env("BERM_DATA_DIR", folder.path()));
    }
    dev.end(Signal::INT);
}
