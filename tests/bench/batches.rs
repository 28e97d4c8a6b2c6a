//! `berm batch` on two workers: at two sizes, beside a client that drives each task itself, and through kills.

use std::sync::atomic::{AtomicUsize, Ordering};

use berm_harness::{Cluster, Environment, Process, Setup, bash, column, in_parallel, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::figures::milliseconds;

const PARALLEL: usize = 8;
const FEW: usize = 500;
const MANY: usize = 5000;
const SCRIPT: &str = "echo $TASK | tee answer";
const ROLES: [&str; 4] = ["api", "scheduler", "worker-1", "worker-2"];

/// A new installation, so that no measurement inherits the memory or the rows of another.
struct Scene {
    berm: Cluster,
    base: Environment,
    folder: tempfile::TempDir,
    tasks: usize,
}

struct Cost {
    milliseconds_per_task: f64,
    /// The sum of the peaks of the client and of [`ROLES`].
    peak_mib: u64,
}

pub fn run() {
    let by_client = Scene::new(FEW).drive_from_client();
    let few = Scene::new(FEW).run_batch(false);
    let many = Scene::new(MANY).run_batch(true);
    let rate = |milliseconds_per_task: f64| 1000.0 / milliseconds_per_task;
    println!(
        "  {FEW} tasks: {:.1} a second; driven by the client: {:.1}; {:.1}× as many",
        rate(few.milliseconds_per_task),
        rate(by_client),
        by_client / few.milliseconds_per_task
    );
    println!(
        "  {MANY} tasks with three kills: {:.1} a second; {:.2}× the time for each task",
        rate(many.milliseconds_per_task),
        many.milliseconds_per_task / few.milliseconds_per_task
    );
    let growth = many.peak_mib as f64 / few.peak_mib as f64;
    println!(
        "  memory for all tasks: {} MiB; for a tenth: {} MiB; {growth:.2}×",
        many.peak_mib, few.peak_mib
    );
}

impl Scene {
    fn new(tasks: usize) -> Self {
        let berm = Setup::containers().workers(2).set("CAPACITY_MIB", 32_768).start();
        let base = berm.environment();
        base.sh("seq 1000 >file");
        let folder = tempfile::tempdir().unwrap();
        bash(&folder, &format!("seq {tasks} >tasks"));
        Self { berm, base, folder, tasks }
    }

    /// Sends the requests that `berm batch` sent at 438060e, but writes no files. Returns the time for each task.
    fn drive_from_client(&self) -> f64 {
        let checkpoint = self.base.post("/checkpoints", json!({})).fresh_key().send().data(201);
        let next = AtomicUsize::new(0);
        let run_tasks = |_| {
            while next.fetch_add(1, Ordering::Relaxed) < self.tasks {
                let fork = self.base.fork_with(json!({ "name": "task", "snapshotId": checkpoint["id"] }));
                fork.get("/runs").data(200);
                let run = fork.settled(&fork.submit(json!({ "command": SCRIPT, "env": { "TASK": "1" } })));
                for part in ["output", "diff"] {
                    assert!(
                        self.berm
                            .get(&format!("/v1/runs/{}/{part}", text(&run["id"])))
                            .bytes
                            .ends_with(b"1\n")
                    );
                }
                fork.request("DELETE", "").send().expect(200);
            }
        };
        milliseconds(|| in_parallel(PARALLEL, run_tasks)) / self.tasks as f64
    }

    fn start_client(&self, log: &str) -> Process {
        let parallel = PARALLEL.to_string();
        let mut client = self.berm.cli(&["batch", &self.base.id, "tasks", "-o", "results", "-j", &parallel]);
        client.args(["--command", SCRIPT]).current_dir(&self.folder);
        Process::start(client, &self.folder.path().join(log))
    }

    /// Waits until the results of about this many tasks are in the folder.
    fn await_results(&self, count: usize) {
        let results = self.folder.path().join("results");
        for number in (1..=count).step_by(20).chain([count]) {
            wait_until("a result", || results.join(format!("{number}/status.json")).exists());
        }
    }

    fn run_batch(mut self, with_kills: bool) -> Cost {
        let mut peak_mib = 0;
        let time = milliseconds(|| {
            let mut client = self.start_client("first.log");
            if with_kills {
                client = self.kill_each_once(client);
            }
            self.await_results(self.tasks - 4 * PARALLEL);
            let roles = ROLES.map(|role| self.berm.process(role));
            peak_mib = roles.iter().chain([&&client]).map(|process| process.pid.peak_mib()).sum();
            wait_until("the client's end", || !client.pid.is_alive());
            assert!(client.end(Signal::KILL).success());
        });
        self.require_one_result_each();
        Cost { milliseconds_per_task: time / self.tasks as f64, peak_mib }
    }

    /// Returns the client that replaces `client`.
    fn kill_each_once(&mut self, mut client: Process) -> Process {
        self.await_results(self.tasks / 10);
        self.berm.end("api", Signal::KILL);
        self.berm.set("LISTEN", self.berm.url.replace("http://", ""));
        self.berm.start_api("api");
        self.await_results(self.tasks / 5);
        self.berm.end("scheduler", Signal::KILL);
        self.berm.start_scheduler("scheduler");
        self.await_results(self.tasks / 3);
        client.end(Signal::KILL);
        self.start_client("second.log")
    }

    fn require_one_result_each(&self) {
        bash(&self.folder, "find results -name output -exec cat {} + | sort -n | cmp - tasks");
        // One more Run made the base's file.
        assert_eq!(self.berm.database.sql("SELECT count(*) FROM runs"), [(self.tasks + 1).to_string()]);
        assert_eq!(self.berm.database.sql("SELECT max(attempt) FROM batch_tasks"), ["1"]);
        assert_eq!(column(&self.berm.get("/v1/environments").data(200), "id"), [&*self.base.id]);
    }
}
