//! Clients that work at random, retry with their keys, and write down what they are told.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use berm_harness::{Client, Reply, Request, column, text, wait_for};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

/// After this long a client takes its API for frozen, and tries another.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Few enough that no checkpoint expires.
const OPERATIONS_PER_SANDBOX: usize = 40;

/// A Run's token with this suffix names the file that a background process writes after the Run has ended.
pub const LATE: &str = "-late";

/// A token is the name and the content of a file.
#[derive(Debug)]
pub enum Deed {
    /// A command or Run that tells the witness its token, writes it and prints all files.
    Execute(String),
    /// The start of a process that only tells the witness its token.
    Spawn(String),
    Write(String),
    /// A commit, checkpoint or stop.
    Save,
    /// A checkpoint, after which a read found the file of this token.
    SaveThenSee(String),
    /// A restore or rollback to this commit or checkpoint.
    Return(String),
    /// A fork from this checkpoint, or else from the current state.
    Fork(Option<String>),
    /// A creation or deletion.
    Other,
}

pub struct Entry {
    pub deed: Deed,
    /// The ended job, as the API showed it.
    pub job: Value,
}

impl Entry {
    /// The id of the commit, checkpoint or child that the job made.
    pub fn made(&self) -> Option<&str> {
        let result = &self.job["result"];
        let places = [&result["checkpoint"]["snapshotId"], &result["data"]["id"], &result["id"]];
        let id = places.into_iter().find_map(Value::as_str)?;
        let holds_files = self.job["kind"] == "fork" || id.starts_with("snap_") || id.starts_with("cmt_");
        holds_files.then_some(id)
    }
}

/// How a job ended.
struct Outcome {
    succeeded: bool,
    /// See [`Entry::made`].
    made: Option<String>,
}

/// Whether a request waits for its job to end.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    AtRandom,
    Never,
}

pub struct Shared {
    pub apis: RwLock<[Client; 2]>,
    witness_port: u16,
    history: Mutex<Vec<Entry>>,
    dismissed: AtomicBool,
}

/// Dropping a `Dismissal` makes the customers stop working.
pub struct Dismissal<'a>(&'a Shared);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        self.0.dismissed.store(true, SeqCst);
    }
}

impl Shared {
    pub fn new(api: &Client, witness_port: u16) -> Self {
        Self {
            apis: [api.clone(), api.clone()].into(),
            witness_port,
            history: Mutex::default(),
            dismissed: false.into(),
        }
    }

    pub fn operations(&self) -> usize {
        self.history.lock().unwrap().len()
    }

    pub fn dismissal(&self) -> Dismissal<'_> {
        Dismissal(self)
    }

    pub fn into_history(self) -> Vec<Entry> {
        self.history.into_inner().unwrap()
    }

    /// Sends the request to random APIs until a reply `counts`. Every earlier reply must be a 503.
    fn insist(
        &self,
        what: &str,
        request: impl Fn(&Client) -> Request,
        counts: impl Fn(&Reply) -> bool,
    ) -> Reply {
        wait_for(what, || {
            let api = self.apis.read().unwrap()[rand::random_range(0..2)].clone();
            let reply = request(&api).timeout(TIMEOUT).try_send().ok()?;
            assert!(counts(&reply) || reply.status == 503, "{what}: {} {}", reply.status, reply.body);
            Some(reply).filter(&counts)
        })
    }

    fn get(&self, path: &str) -> Value {
        self.insist(path, |api| api.request("GET", path), |reply| reply.status == 200).body
    }
}

/// An App or Environment that a customer owns.
struct Own {
    path: String,
    /// The commits or checkpoints that were acknowledged.
    saved: Vec<String>,
    operations: usize,
}

impl Own {
    fn new(id: &str) -> Self {
        let root = if id.starts_with("app_") { "/api/apps" } else { "/v1/environments" };
        Self { path: format!("{root}/{id}"), saved: Vec::new(), operations: 0 }
    }

    fn is_app(&self) -> bool {
        self.path.starts_with("/api")
    }

    /// Picks the value for this kind of sandbox.
    fn either<T>(&self, app: T, environment: T) -> T {
        if self.is_app() { app } else { environment }
    }
}

pub struct Customer<'a> {
    shared: &'a Shared,
    number: u64,
    random: StdRng,
    sent: usize,
    sandboxes: Vec<Own>,
}

impl<'a> Customer<'a> {
    pub fn new(shared: &'a Shared, number: u64, random: StdRng) -> Self {
        Self { shared, number, random, sent: 0, sandboxes: Vec::new() }
    }

    fn token(&mut self) -> String {
        self.sent += 1;
        format!("t{}-{}", self.number, self.sent)
    }

    /// Returns the job's id. One request in ten is sent again, and must get the same job.
    fn submit(&mut self, method: &str, path: &str, body: &Value, wait: Wait) -> String {
        let key = self.token();
        let waits = wait == Wait::AtRandom && self.random.random();
        let prefer = if waits { "wait" } else { "respond-async" };
        let send = || {
            let request =
                |api: &Client| api.request(method, path).key(&key).header("Prefer", prefer).json(body);
            let reply = self.shared.insist(path, request, |reply| reply.headers.contains_key("job-id"));
            reply.header("job-id").to_owned()
        };
        let job = send();
        let is_sent_again = !self.random.random_ratio(9, 10);
        if is_sent_again {
            assert!(send() == job, "{key} has two jobs");
        }
        job
    }

    fn await_end(&self, job: &str) -> Value {
        let poll = || Some(self.shared.get(&format!("/v1/jobs/{job}?wait=2"))["data"].take());
        wait_for(job, || poll().filter(|job| !job["finishedAt"].is_null()))
    }

    /// Waits for the job to end, and adds the job to the history.
    fn settle(&mut self, job: &str, deed: Deed) -> Outcome {
        let entry = Entry { deed, job: self.await_end(job) };
        let outcome =
            Outcome { succeeded: entry.job["status"] == "succeeded", made: entry.made().map(String::from) };
        self.shared.history.lock().unwrap().push(entry);
        outcome
    }

    fn perform(&mut self, method: &str, path: &str, body: Value, deed: Deed) -> Outcome {
        let job = self.submit(method, path, &body, Wait::AtRandom);
        self.settle(&job, deed)
    }

    /// A script that sends the token to the witness, writes the token's file and prints all files.
    fn script(&mut self, token: &str) -> String {
        let pause = ["0", "0", "0", "0.1", "0.5"].choose(&mut self.random).unwrap();
        format!(
            "exec 3<>/dev/tcp/a.test/{} && echo {token} >&3 && read <&3 && sleep {pause} && echo {token} >{token} && cat t*",
            self.shared.witness_port
        )
    }

    /// Leaves a writer in its own cgroup, and takes a checkpoint before the writer writes. A file that a
    /// read then finds must be in the next checkpoint, which the Environment goes back to.
    fn outlive_a_run(&mut self, own: &mut Own) {
        let token = self.token();
        let base = own.path.clone();
        // The subshell moves to a new cgroup, and a second later renames the finished file into place.
        let writer = format!(
            "cgroup=/run/berm/cgroup/$(basename $(grep ^0:: /proc/self/cgroup))/own; mkdir $cgroup
            (echo $BASHPID >$cgroup/cgroup.procs; sleep 1; echo {token}{LATE} >.new; sync .new; mv .new {token}{LATE}) &"
        );
        let command = format!("{writer}\n{}", self.script(&token));
        let body = json!({ "command": command });
        let run = self.perform("POST", &format!("{base}/runs"), body, Deed::Execute(token.clone()));
        own.saved.extend(run.made);
        self.perform("POST", &format!("{base}/start"), json!({}), Deed::Other);

        let job = self.submit("POST", &format!("{base}/checkpoints"), &json!({}), Wait::AtRandom);
        self.await_end(&job);
        let is_seen = self.file_appears(&format!("{base}/files/{token}{LATE}"));
        let deed = if is_seen { Deed::SaveThenSee(token + LATE) } else { Deed::Save };
        let first_checkpoint = self.settle(&job, deed);
        own.saved.extend(first_checkpoint.made);

        let next_checkpoint = self.perform("POST", &format!("{base}/checkpoints"), json!({}), Deed::Save);
        if let Some(id) = next_checkpoint.made {
            self.go_back(own, &id);
            own.saved.push(id);
        }
    }

    /// Starts a process, which may still be running during the sandbox's next jobs.
    fn spawn(&mut self, own: &Own) {
        let token = self.token();
        let port = self.shared.witness_port;
        let command = format!("exec 3<>/dev/tcp/a.test/{port} && echo {token} >&3 && read <&3 && sleep 1");
        let path = format!("{}/processes", own.path);
        self.perform("POST", &path, json!({ "command": command }), Deed::Spawn(token));
    }

    /// Whether any of ten reads, 200 ms apart, finds the file.
    fn file_appears(&self, path: &str) -> bool {
        for _ in 0..10 {
            std::thread::sleep(Duration::from_millis(200));
            let api = self.shared.apis.read().unwrap()[0].clone();
            let read = api.request("GET", path).timeout(TIMEOUT).try_send();
            if read.is_ok_and(|reply| reply.status == 200) {
                return true;
            }
        }
        false
    }

    /// Restores or rolls back until a try succeeds, because a failed try may have changed the files.
    fn go_back(&mut self, own: &Own, id: &str) {
        berm_harness::wait_until("a return", || {
            let (rest, body) = own
                .either(("restore", json!({ "commit_id": id })), ("rollbacks", json!({ "snapshotId": id })));
            self.perform("POST", &format!("{}/{rest}", own.path), body, Deed::Return(id.into())).succeeded
        });
    }

    /// Queues `count` commands before waiting for any. Returns whether the last command succeeded.
    fn execute(&mut self, own: &mut Own, count: usize) -> bool {
        let path = format!("{}/{}", own.path, own.either("commands", "runs"));
        let wait = if count == 1 { Wait::AtRandom } else { Wait::Never };
        let mut queued = Vec::new();
        for _ in 0..count {
            let token = self.token();
            let script = self.script(&token);
            let job = self.submit("POST", &path, &json!({ "command": script }), wait);
            queued.push((job, token));
        }
        let mut succeeded = false;
        for (job, token) in queued {
            let outcome = self.settle(&job, Deed::Execute(token));
            succeeded = outcome.succeeded;
            own.saved.extend(outcome.made);
        }
        succeeded
    }

    /// Customers with even numbers make Apps, and the others make Environments.
    fn create(&mut self) -> Own {
        if self.number.is_multiple_of(2) {
            let key = self.token();
            let request = |api: &Client| {
                api.post("/api/apps", json!({ "name": key, "template_id": "blank" })).key(&key)
            };
            let reply = self.shared.insist("an App", request, |reply| reply.status == 200);
            return Own::new(text(&reply.body["id"]));
        }
        wait_for("an Environment", || {
            let job = self.submit("POST", "/v1/environments", &json!({ "name": "x" }), Wait::Never);
            let creation = self.shared.get(&format!("/v1/jobs/{job}"));
            let own = Own::new(text(&creation["data"]["environmentId"]));
            let is_ready = self.settle(&job, Deed::Other).succeeded;
            if !is_ready {
                self.perform("DELETE", &own.path, json!({}), Deed::Other);
            }
            is_ready.then_some(own)
        })
    }

    /// Does one random operation on the sandbox.
    fn step(&mut self, own: &mut Own) {
        let base = own.path.clone();
        let earlier = own.saved.choose(&mut self.random).cloned();
        let may_fork = !own.is_app() && self.sandboxes.len() < 2;
        let at = |rest: &str| format!("{base}/{rest}");
        match (self.random.random_range(0..20), earlier) {
            (0..3, _) => {
                let token = self.token();
                let path = at(&format!("files/{token}"));
                let body = json!({ "content": format!("{token}\n") });
                self.perform("PUT", &path, body, Deed::Write(token));
            }
            (3..5, _) => {
                let (rest, body) =
                    own.either(("commits", json!({ "message": "Save" })), ("checkpoints", json!({})));
                let save = self.perform("POST", &at(rest), body, Deed::Save);
                own.saved.extend(save.made);
            }
            (5, _) => {
                self.perform("POST", &at("stop"), json!({}), Deed::Save);
            }
            (6..8, Some(id)) => self.go_back(own, &id),
            (8, earlier) if may_fork => {
                let from = if earlier.is_some() && self.random.random() { earlier } else { None };
                let body = json!({ "name": "x", "snapshotId": from });
                let fork = self.perform("POST", &at("forks"), body, Deed::Fork(from));
                if let Some(child) = fork.made {
                    self.sandboxes.push(Own::new(&child));
                }
            }
            (9..11, _) => {
                self.execute(own, 3);
            }
            (11..13, _) if !own.is_app() => self.outlive_a_run(own),
            (13..15, _) if !own.is_app() => self.spawn(own),
            _ => {
                self.execute(own, 1);
            }
        }
    }

    /// Has the sandbox print its files, and requires that every acknowledged commit or checkpoint is listed.
    fn look_over(&mut self, own: &mut Own) {
        berm_harness::wait_until("a command", || self.execute(own, 1));
        let path = format!("{}/{}?limit=100", own.path, own.either("commits", "checkpoints"));
        let list = self.shared.get(&path);
        let listed = column(&list[own.either("results", "data")], "id");
        let lost = own.saved.iter().find(|id| !listed.contains(id));
        assert_eq!(lost, None, "{} has lost this", own.path);
    }

    pub fn work(&mut self) {
        while !self.shared.dismissed.load(SeqCst) {
            let mut own = match self.sandboxes.len() {
                0 => self.create(),
                count => self.sandboxes.swap_remove(self.random.random_range(0..count)),
            };
            own.operations += 1;
            if own.operations < OPERATIONS_PER_SANDBOX {
                self.step(&mut own);
                self.sandboxes.push(own);
            } else {
                self.look_over(&mut own);
                self.perform("DELETE", &own.path, json!({}), Deed::Other);
            }
        }
    }

    pub fn inspect(&mut self) {
        let mut sandboxes = std::mem::take(&mut self.sandboxes);
        for own in &mut sandboxes {
            self.look_over(own);
        }
        self.sandboxes = sandboxes;
    }

    pub fn leave(mut self) {
        for own in std::mem::take(&mut self.sandboxes) {
            self.perform("DELETE", &own.path, json!({}), Deed::Other);
        }
    }
}
