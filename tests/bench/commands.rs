//! Commands on running Apps: one at a time, many at once, and after a long history.

use std::cell::RefCell;
use std::process::Command;

use berm_harness::{App, Cluster, Setup, in_parallel};
use rustix::process::Signal;

use crate::figures::{Samples, in_turns, milliseconds, print_as_long, print_sooner};
use crate::runc::Runc;

const SANDBOXES: usize = 64;
const JOBS: usize = 100_000;
const ROUNDS: usize = 10;
const ROLES: [&str; 3] = ["api", "scheduler", "worker-1"];

/// Each App has a sandbox, three events and ten finished commands with their keys.
const HISTORY: &str = "
    CREATE TEMPORARY TABLE old AS SELECT 'sbx_' || md5(n::text) AS sandbox, 'app_' || md5(n::text) AS app FROM generate_series(1, 100000) n;
    INSERT INTO sandboxes (id, account_id, owner_id, profile, isolation, image_name, image_digest, cpus, memory_mib, disk_mib)
        SELECT sandbox, account_id, app, profile, isolation, image_name, image_digest, cpus, memory_mib, disk_mib FROM old, sandboxes;
    INSERT INTO apps (id, account_id, sandbox_id, name, slug, template) SELECT app, account_id, sandbox, name, app, template FROM old, apps;
    INSERT INTO events (id, sandbox_id, kind, reason) SELECT 'evt_' || md5(e.id || sandbox), sandbox, kind, reason FROM old, events e;
    INSERT INTO jobs (id, sandbox_id, account_id, owner_id, kind, work, ahead, immediate, status, outcome, started_at, finished_at)
        SELECT 'job_' || md5(n || sandbox), sandbox, account_id, app, kind, work, ahead, immediate, status, outcome, started_at, finished_at
        FROM generate_series(1, 10) n, old, jobs;
    INSERT INTO idempotency_keys (scope, key, fingerprint, job_id) SELECT account_id, md5(id), sha256(id::bytea), id FROM jobs";

fn setup() -> Setup {
    Setup::containers().set("APP_IDLE_SECONDS", 3600).set("CAPACITY_MIB", SANDBOXES * 2048)
}

fn time_command(app: &App) -> f64 {
    milliseconds(|| assert_eq!(app.sh("echo ready"), "ready"))
}

pub fn latency() {
    let berm = setup().start();
    let folder = tempfile::tempdir().unwrap();
    let app = berm.app();
    let runc = Runc::start(folder.path());
    let ours = || time_command(&app);
    let theirs = || milliseconds(|| assert_eq!(runc.sh("echo ready"), "ready"));
    let times = in_turns(500, [&ours, &theirs]);
    print_sooner("a command", "runc exec", &times);
    println!("  its p99 is {:.1}× its median", times[0].p99() / times[0].median());
}

pub fn history() {
    // Side 0 gets the long history, and side 1 keeps an empty database.
    let clusters = [setup().start(), setup().start()];
    let apps = [clusters[0].app(), clusters[1].app()];
    for app in &apps {
        app.sh("true");
    }
    for statement in [HISTORY, "VACUUM ANALYZE", "CHECKPOINT"] {
        clusters[0].database.sql(statement);
    }
    let count_rows =
        |table: &str| clusters[0].database.sql(&format!("SELECT count(*)::text FROM {table}")).concat();
    let sandboxes = count_rows("sandboxes");
    let jobs = count_rows("jobs");
    let measure = format!("a command beside {sandboxes} sandboxes and {jobs} jobs");

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..10 {
        for side in [0, 1] {
            // The other installation stands still, so that each pays only for its own background work.
            let other = &clusters[1 - side];
            signal_roles(other, Signal::STOP);
            for _ in 0..50 {
                times[side].push(time_command(&apps[side]));
            }
            signal_roles(other, Signal::CONT);
        }
    }
    print_as_long(&measure, "in an empty database", &times.map(Samples::from_iter));
}

fn signal_roles(berm: &Cluster, signal: Signal) {
    for role in ROLES {
        berm.process(role).pid.signal(signal);
    }
}

/// The memory of all roles together.
fn memory_mib(berm: &Cluster) -> u64 {
    let kib: u64 = ROLES.iter().map(|role| berm.process(role).pid.memory_kib("Pss")).sum();
    kib >> 10
}

/// Shares `count` calls of `work` among `threads`, and returns the elapsed milliseconds per call.
/// `work` gets the number of its thread.
fn time_per_call(threads: usize, count: usize, work: &(dyn Fn(usize) + Sync)) -> f64 {
    let share = count.div_ceil(threads);
    let do_share = |thread: usize| {
        for _ in 0..share {
            work(thread);
        }
    };
    let total = milliseconds(|| in_parallel(threads, do_share));
    total / (share * threads) as f64
}

fn per_second(milliseconds_each: f64) -> f64 {
    1000.0 / milliseconds_each
}

pub fn throughput() {
    let berm = setup().start();
    let at_first = memory_mib(&berm);
    let mut apps = Vec::new();
    for _ in 0..SANDBOXES {
        apps.push(berm.app());
    }
    for app in &apps {
        app.sh("true");
    }
    let cores = std::thread::available_parallelism().unwrap().get();
    let memory = RefCell::new(Vec::new());
    let run_in_app = |number: usize| {
        apps[number].sh("true");
    };
    let run_on_host =
        |_: usize| assert!(Command::new("bash").args(["-c", "true"]).status().unwrap().success());
    let ours = || {
        let time = time_per_call(SANDBOXES, JOBS / ROUNDS, &run_in_app);
        memory.borrow_mut().push(memory_mib(&berm));
        time
    };
    let bare = || time_per_call(cores, 3000, &run_on_host);
    // `in_turns` adds a round to warm up, which makes `ROUNDS` in all.
    let [our_times, bare_times] = in_turns(ROUNDS - 1, [&ours, &bare]);
    let our_rate = per_second(our_times.median());
    let bare_rate = per_second(bare_times.median());
    println!(
        "  {:.0} commands a second over {SANDBOXES} Apps (at worst {:.0}); bare bash on {cores} cores: {:.0} (at worst {:.0}); {:.0}%",
        our_rate,
        per_second(our_times.p99()),
        bare_rate,
        per_second(bare_times.p99()),
        100.0 * our_rate / bare_rate
    );
    for app in &apps {
        app.stop();
    }
    println!(
        "  API, scheduler and worker: {at_first} MiB idle; {:?} after each {} jobs; {} idle again",
        memory.borrow(),
        JOBS / ROUNDS,
        memory_mib(&berm)
    );
}
