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

/// Added to the token of a Run, it names the file that its background writes once the Run has ended.
pub const LATE: &str = "-late";

/// A token is the name and the content of a file.
#[derive(Debug)]
pub enum Deed {
    /// A command or Run that tells the witness its token, writes it and prints all files.
    Execute(String),
    Write(String),
    /// A commit, checkpoint or stop.
    Save,
    /// A checkpoint, after which a read found the file of this token.
    SaveThenSee(String),
    /// A restore or rollback to this commit or checkpoint.
    Return(String),
    Fork(Option<String>),
    /// A creation or deletion.
    Other,
}

pub struct Entry {
    pub deed: Deed,
    /// As the API showed it once it had ended.
    pub job: Value,
}

impl Entry {
    /// The id of the commit, checkpoint or child that it made.
    pub fn made(&self) -> Option<&str> {
        let result = &self.job["result"];
        let id = [&result["checkpoint"]["snapshotId"], &result["data"]["id"], &result["id"]]
            .into_iter()
            .find_map(Value::as_str)?;
        Some(id).filter(|id| self.job["kind"] == "fork" || id.starts_with("snap_") || id.starts_with("cmt_"))
    }
}

pub struct Shared {
    pub apis: RwLock<[Client; 2]>,
    witness_port: u16,
    history: Mutex<Vec<Entry>>,
    dismissed: AtomicBool,
}

/// Sends the customers home when it is dropped.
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

    /// Asks any API until one gives an answer that counts. Until then only 503 may come.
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

    /// The first for an App, and the second for an Environment.
    fn either<T>(&self, app: T, environment: T) -> T {
        if self.path.starts_with("/api") { app } else { environment }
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

    /// Returns the job. A retry that was not needed must get the same.
    fn submit(&mut self, method: &str, path: &str, body: &Value, may_wait: bool) -> String {
        let (key, prefer) =
            (self.token(), if may_wait && self.random.random() { "wait" } else { "respond-async" });
        let send = || {
            let request =
                |api: &Client| api.request(method, path).key(&key).header("Prefer", prefer).json(body);
            self.shared
                .insist(path, request, |reply| reply.headers.contains_key("job-id"))
                .header("job-id")
                .to_owned()
        };
        let job = send();
        assert!(self.random.random_ratio(9, 10) || send() == job, "{key} has two jobs");
        job
    }

    fn await_end(&self, job: &str) -> Value {
        let poll = || Some(self.shared.get(&format!("/v1/jobs/{job}?wait=2"))["data"].take());
        wait_for(job, || poll().filter(|job| !job["finishedAt"].is_null()))
    }

    /// Returns whether it succeeded, and what it made.
    fn settle(&mut self, job: &str, deed: Deed) -> (bool, Option<String>) {
        let entry = Entry { deed, job: self.await_end(job) };
        let outcome = (entry.job["status"] == "succeeded", entry.made().map(String::from));
        self.shared.history.lock().unwrap().push(entry);
        outcome
    }

    fn perform(&mut self, method: &str, path: &str, body: Value, deed: Deed) -> (bool, Option<String>) {
        let job = self.submit(method, path, &body, true);
        self.settle(&job, deed)
    }

    fn script(&mut self, token: &str) -> String {
        let pause = ["0", "0", "0", "0.1", "0.5"].choose(&mut self.random).unwrap();
        format!(
            "exec 3<>/dev/tcp/a.test/{} && echo {token} >&3 && read <&3 && sleep {pause} && echo {token} >{token} && cat t*",
            self.shared.witness_port
        )
    }

    /// Leaves a writer in a cgroup of its own, and takes a checkpoint before that writes. What a read then
    /// finds must be in the next checkpoint, which the Environment goes back to.
    fn outlive_a_run(&mut self, own: &mut Own) {
        let (token, base) = (self.token(), own.path.clone());
        let writer = format!(
            "cgroup=/run/berm/cgroup/$(basename $(grep ^0:: /proc/self/cgroup))/own; mkdir $cgroup
            (echo $BASHPID >$cgroup/cgroup.procs; sleep 1; echo {token}{LATE} >.new; sync .new; mv .new {token}{LATE}) &"
        );
        let command = format!("{writer}\n{}", self.script(&token));
        let ran = self.perform(
            "POST",
            &format!("{base}/runs"),
            json!({ "command": command }),
            Deed::Execute(token.clone()),
        );
        own.saved.extend(ran.1);
        self.perform("POST", &format!("{base}/start"), json!({}), Deed::Other);

        let job = self.submit("POST", &format!("{base}/checkpoints"), &json!({}), true);
        self.await_end(&job);
        let is_seen = (0..10).any(|_| {
            std::thread::sleep(Duration::from_millis(200));
            let api = self.shared.apis.read().unwrap()[0].clone();
            let read = api.request("GET", &format!("{base}/files/{token}{LATE}")).timeout(TIMEOUT).try_send();
            read.is_ok_and(|reply| reply.status == 200)
        });
        own.saved
            .extend(self.settle(&job, if is_seen { Deed::SaveThenSee(token + LATE) } else { Deed::Save }).1);
        if let (_, Some(next)) = self.perform("POST", &format!("{base}/checkpoints"), json!({}), Deed::Save) {
            self.go_back(own, &next);
            own.saved.push(next);
        }
    }

    /// A restore that failed may have changed the files, so it is made again.
    fn go_back(&mut self, own: &Own, id: &str) {
        berm_harness::wait_until("a return", || {
            let (rest, body) = own
                .either(("restore", json!({ "commit_id": id })), ("rollbacks", json!({ "snapshotId": id })));
            self.perform("POST", &format!("{}/{rest}", own.path), body, Deed::Return(id.into())).0
        });
    }

    /// Queues them all before it waits for any. Returns whether the last succeeded.
    fn execute(&mut self, own: &mut Own, count: usize) -> bool {
        let mut submit = |_| {
            let token = self.token();
            let script = self.script(&token);
            let path = format!("{}/{}", own.path, own.either("commands", "runs"));
            (self.submit("POST", &path, &json!({ "command": script }), count == 1), token)
        };
        let mut succeeded = false;
        for (job, token) in (0..count).map(&mut submit).collect::<Vec<_>>() {
            let made;
            (succeeded, made) = self.settle(&job, Deed::Execute(token));
            own.saved.extend(made);
        }
        succeeded
    }

    fn create(&mut self) -> Own {
        if self.number.is_multiple_of(2) {
            let key = self.token();
            let request = |api: &Client| {
                api.post("/api/apps", json!({ "name": key, "template_id": "blank" })).key(&key)
            };
            return Own::new(text(
                &self.shared.insist("an App", request, |reply| reply.status == 200).body["id"],
            ));
        }
        wait_for("an Environment", || {
            let job = self.submit("POST", "/v1/environments", &json!({ "name": "x" }), false);
            let own = Own::new(text(&self.shared.get(&format!("/v1/jobs/{job}"))["data"]["environmentId"]));
            let (is_ready, _) = self.settle(&job, Deed::Other);
            if !is_ready {
                self.perform("DELETE", &own.path, json!({}), Deed::Other);
            }
            Some(own).filter(|_| is_ready)
        })
    }

    fn step(&mut self, own: &mut Own) {
        let (base, earlier) = (own.path.clone(), own.saved.choose(&mut self.random).cloned());
        let at = |rest: &str| format!("{base}/{rest}");
        match (self.random.random_range(0..20), earlier) {
            (0..3, _) => {
                let token = self.token();
                self.perform(
                    "PUT",
                    &at(&format!("files/{token}")),
                    json!({ "content": format!("{token}\n") }),
                    Deed::Write(token),
                );
            }
            (3..5, _) => {
                let (rest, body) =
                    own.either(("commits", json!({ "message": "Save" })), ("checkpoints", json!({})));
                own.saved.extend(self.perform("POST", &at(rest), body, Deed::Save).1);
            }
            (5, _) => drop(self.perform("POST", &at("stop"), json!({}), Deed::Save)),
            (6..8, Some(id)) => self.go_back(own, &id),
            (8, from) if own.either(false, self.sandboxes.len() < 2) => {
                let from = from.filter(|_| self.random.random());
                let (_, child) = self.perform(
                    "POST",
                    &at("forks"),
                    json!({ "name": "x", "snapshotId": from }),
                    Deed::Fork(from),
                );
                self.sandboxes.extend(child.as_deref().map(Own::new));
            }
            (9..11, _) => drop(self.execute(own, 3)),
            (11..13, _) if own.either(false, true) => self.outlive_a_run(own),
            _ => drop(self.execute(own, 1)),
        }
    }

    /// Has its files printed, and requires that all it has saved is still listed.
    fn look_over(&mut self, own: &mut Own) {
        berm_harness::wait_until("a command", || self.execute(own, 1));
        let list =
            self.shared.get(&format!("{}/{}?limit=100", own.path, own.either("commits", "checkpoints")));
        let listed = column(&list[own.either("results", "data")], "id");
        assert_eq!(own.saved.iter().find(|id| !listed.contains(id)), None, "{} has lost this", own.path);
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
        sandboxes.iter_mut().for_each(|own| self.look_over(own));
        self.sandboxes = sandboxes;
    }

    pub fn leave(mut self) {
        for own in std::mem::take(&mut self.sandboxes) {
            self.perform("DELETE", &own.path, json!({}), Deed::Other);
        }
    }
}
