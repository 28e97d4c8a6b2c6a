//! Runs berm as it is deployed: a real Postgres, and each role as a process of the real binary.
//!
//! Any failure panics. A [`Cluster`] is audited when it is dropped.

#![allow(clippy::unwrap_used)]

mod audit;
mod browser;
mod bucket;
mod buildah;
mod client;
mod cluster;
mod database;
mod dev;
mod e2b;
mod internet;
mod process;
mod processes;
mod project;
mod receiver;
mod release;
mod sandboxes;
mod setup;
mod store;
mod tap;
mod template;
mod visitors;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

pub use self::browser::Browser;
pub use self::bucket::Bucket;
pub use self::buildah::{Buildah, start_registry};
pub use self::client::{Client, Reply, Request};
pub use self::cluster::Cluster;
pub use self::database::Database;
pub use self::dev::Dev;
pub use self::e2b::{E2bSandbox, Frames, frame};
pub use self::internet::Internet;
pub use self::process::{Pid, Process};
pub use self::processes::Spawned;
pub use self::project::real_project;
pub use self::receiver::{Received, Receiver};
pub use self::sandboxes::{App, Environment};
pub use self::setup::Setup;
pub use self::tap::{Fate, Tap};
pub use self::visitors::{Terminal, Visitor};

/// How many times slower than usual this host is: `BERM_TEST_SLOWNESS`, else 1. Deadlines and
/// leases are stretched by it.
pub fn slowness() -> u32 {
    std::env::var("BERM_TEST_SLOWNESS").map_or(1, |factor| factor.parse().unwrap())
}

/// How long a test waits for anything. It only bounds a failure, and measures nothing.
fn patience() -> Duration {
    Duration::from_secs(180) * slowness()
}

/// The driver of the conformance suite: `BERM_TEST_DRIVER`, else the container.
pub fn driver() -> String {
    std::env::var("BERM_TEST_DRIVER").unwrap_or("container".into())
}

/// As [`driver`], for tests that need a MicroVM.
pub fn microvm_driver() -> String {
    Some(driver()).filter(|driver| driver != "container").unwrap_or("qemu".into())
}

/// `BERM_TEST_BINARY`, else the binary that was built together with this test.
pub fn binary() -> PathBuf {
    let built_with_test = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("berm");
    std::env::var_os("BERM_TEST_BINARY").map_or_else(built_with_test, PathBuf::from)
}

/// The binary, with none of the caller's settings but those that say where programs, packages and the
/// cache are.
pub fn berm() -> Command {
    let kept = ["BERM_CACHE_DIR", "BERM_DEBIAN_MIRROR", "BERM_POSTGRES_BIN", "BERM_CLOUD_HYPERVISOR"];
    let mut command = Command::new(binary());
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("BERM_") && !kept.contains(&&**name))
    {
        command.env_remove(name);
    }
    command
}

/// A program that Debian does not package: the one that `ops/test` has installed, else that on PATH.
pub fn tool(name: &str) -> Command {
    let installed = binary().ancestors().nth(2).unwrap().join("tools").join(name);
    let found = Some(installed).filter(|path| path.exists()).or(berm_worker::sys::programs::locate(name));
    Command::new(found.unwrap_or_else(|| panic!("{name} is not installed; run ops/test")))
}

/// A file of the checkout.
pub fn source(path: &str) -> PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The folder with the packages from npm.
pub fn node_tools() -> PathBuf {
    assert!(source("tests/node/node_modules").exists(), "run `npm ci` in tests/node, as ops/test does");
    source("tests/node")
}

/// Runs the calling test again in a new namespace (`--net` or `--mount`), after `script`. That run
/// gets true, and this one false once that has passed.
pub fn is_alone(namespace: &str, script: &str) -> bool {
    if std::env::var_os("IS_ALONE").is_some() {
        return true;
    }
    let mut again = Command::new("unshare");
    again
        .args([namespace, "sh", "-ec", &format!("{script}\nIS_ALONE=1 exec \"$@\""), "sh"])
        .arg(std::env::current_exe().unwrap());
    assert!(output_of(again.args(["--exact", std::thread::current().name().unwrap()])).contains(" 1 passed"));
    false
}

/// Runs a program that must succeed, and returns what it printed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&[&*output.stdout, &*output.stderr].concat())
    );
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

/// Runs a script on the host that must succeed, and returns what it printed.
#[track_caller]
pub fn bash(folder: impl AsRef<std::path::Path>, script: &str) -> String {
    output_of(Command::new("bash").args(["-ec", script]).current_dir(folder))
}

/// An address on loopback that was free a moment ago, for a server that cannot choose its own.
pub fn free_address() -> std::net::SocketAddr {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// The addresses of this host's package mirrors, for `BERM_EGRESS_ALLOW_PRIVATE`. The default image uses the same.
pub fn mirror_addresses() -> String {
    let script = r"{ apt-get indextargets --format '$(REPO_URI)'; echo $BERM_DEBIAN_MIRROR; } | sed -nE 's|^https?://([^/]*@)?([^/:]*).*|\2|p' |
        sort -u | xargs -rn1 getent ahosts | cut -d' ' -f1 | sort -u | paste -sd,";
    bash("/", script)
}

/// For a path or a query.
pub fn encode(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// Runs a program that must fail with a single line, and returns that line.
#[track_caller]
pub fn refusal_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    message
}

#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    wait_within(patience(), what, look)
}

#[track_caller]
fn wait_within<T>(limit: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < limit, "waited in vain for {what}");
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)),
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Calls `work` with each number below `count`, all at once.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, work) = (&std::sync::Barrier::new(count), &work);
    std::thread::scope(|scope| {
        let run = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        (0..count).map(run).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The text of a JSON string.
#[track_caller]
pub fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

/// One field of each object in a JSON array.
#[track_caller]
pub fn column(rows: &serde_json::Value, field: &str) -> Vec<String> {
    rows.as_array().unwrap().iter().map(|row| text(&row[field]).to_owned()).collect()
}

/// Runs, as one script in `bash`, the `sh` blocks of a page from the one that has `first`. What they
/// print must be the comments that end their lines as `# → text`.
#[track_caller]
pub fn run_examples(page: &str, first: &str, bash: &mut Command) {
    let blocks = page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let script: String = blocks.skip_while(|block| !block.contains(first)).collect();
    let expected: Vec<_> = script.lines().filter_map(|line| Some(line.split_once("# → ")?.1)).collect();
    assert!(!expected.is_empty(), "the page has no example");
    assert_eq!(output_of(bash.args(["-ec", &script])).lines().collect::<Vec<_>>(), expected);
}
