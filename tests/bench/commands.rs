//! Commands on running Apps: one at a time, many at once, and after a long history.

use std::process::Command;

use berm_harness::{App, Cluster, Setup, in_parallel};
use rustix::process::Signal;

use crate::figures::{in_turns, milliseconds, print_as_long, print_sooner};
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

fn command(app: &App) -> f64 {
    milliseconds(|| assert_eq!(app.sh("echo ready"), "ready"))
}

pub fn latency() {
    let (berm, folder) = (setup().start(), tempfile::tempdir().unwrap());
    let (app, runc) = (berm.app(), Runc::start(folder.path()));
    let times =
        in_turns(500, [&|| command(&app), &|| milliseconds(|| assert_eq!(runc.sh("echo ready"), "ready"))]);
    print_sooner("a command", "runc exec", &times);
    println!("  its p99 is {:.1}× its median", times[0].p99() / times[0].median());
}

pub fn history() {
    let clusters = [(); 2].map(|()| setup().start());
    let apps = clusters.each_ref().map(|berm| berm.app());
    apps.iter().for_each(|app| drop(app.sh("true")));
    for statement in [HISTORY, "VACUUM ANALYZE", "CHECKPOINT"] {
        clusters[0].database.sql(statement);
    }
    let [sandboxes, jobs] = ["sandboxes", "jobs"]
        .map(|table| clusters[0].database.sql(&format!("SELECT count(*)::text FROM {table}")).concat());
    let measure = format!("a command beside {sandboxes} sandboxes and {jobs} jobs");
    // The other installation stands still, so that each pays only for its own background work.
    let turn = |side: usize| {
        let signal = |signal| ROLES.map(|role| clusters[1 - side].process(role).pid.signal(signal));
        signal(Signal::STOP);
        let times: Vec<_> = (0..50).map(|_| command(&apps[side])).collect();
        signal(Signal::CONT);
        times
    };
    let turns: Vec<_> = (0..10).map(|_| [0, 1].map(turn)).collect();
    let times = [0, 1].map(|side| turns.iter().flat_map(|turn| turn[side].clone()).collect());
    print_as_long(&measure, "in an empty database", &times);
}

fn memory_mib(berm: &Cluster) -> u64 {
    ROLES.map(|name| berm.process(name).pid.memory_kib("Pss")).iter().sum::<u64>() >> 10
}

pub fn throughput() {
    let berm = setup().start();
    let at_first = memory_mib(&berm);
    let apps: Vec<_> = (0..SANDBOXES).map(|_| berm.app()).collect();
    apps.iter().for_each(|app| drop(app.sh("true")));
    let each = |threads: usize, count: usize, work: &(dyn Fn(usize) + Sync)| {
        let share = count.div_ceil(threads);
        milliseconds(|| in_parallel(threads, |thread| (0..share).for_each(|_| work(thread))))
            / (share * threads) as f64
    };
    let (cores, memory) =
        (std::thread::available_parallelism().unwrap().get(), std::cell::RefCell::new(Vec::new()));
    let ours = || {
        let time = each(SANDBOXES, JOBS / ROUNDS, &|number| drop(apps[number].sh("true")));
        memory.borrow_mut().push(memory_mib(&berm));
        time
    };
    let bare = || {
        each(cores, 3000, &|_| assert!(Command::new("bash").args(["-c", "true"]).status().unwrap().success()))
    };
    let [ours, bare] = in_turns(ROUNDS - 1, [&ours, &bare])
        .map(|times| [times.median(), times.p99()].map(|time| 1000.0 / time));
    println!(
        "  {:.0} commands a second over {SANDBOXES} Apps (at worst {:.0}); bare bash on {cores} cores: {:.0} (at worst {:.0}); {:.0}%",
        ours[0],
        ours[1],
        bare[0],
        bare[1],
        100.0 * ours[0] / bare[0]
    );
    apps.iter().for_each(App::stop);
    println!(
        "  API, scheduler and worker: {at_first} MiB idle; {:?} after each {} jobs; {} idle again",
        memory.borrow(),
        JOBS / ROUNDS,
        memory_mib(&berm)
    );
}
