//! Brings about one fault at one step of a job, for each step in turn.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use berm_harness::{Bucket, Client, Cluster, Fate, Setup, Tap, text, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fleet::{clear_cache, verify};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    /// The step has no effect.
    Fails,
    /// The step has its effect, but the caller gets no answer.
    GoesUnanswered,
    /// The worker dies as the step is made.
    EndsTheWorker,
}

/// The faults for the step that is tried after `earlier_steps` others.
fn faults_for(earlier_steps: usize) -> Vec<Fault> {
    let all = [Fault::Fails, Fault::GoesUnanswered, Fault::EndsTheWorker];
    if std::env::var_os("BERM_TEST_EVERY_FAULT").is_some() {
        return all.to_vec();
    }
    vec![all[earlier_steps % all.len()]]
}

/// A kind of step.
#[derive(Clone, Copy)]
struct Kind {
    /// How the step's name begins.
    verb: &'static str,
    /// What the step's name contains.
    part: &'static str,
    /// How many steps of this kind are tried in one job, at most.
    most: usize,
}

const KINDS: [Kind; 5] = [
    Kind { verb: "COMMIT", part: "", most: 30 },
    Kind { verb: "GET", part: "/manifests/", most: 30 },
    // A job reads any number of packs, all in one way.
    Kind { verb: "GET", part: "/packs/", most: 2 },
    Kind { verb: "PUT", part: "/packs/", most: 30 },
    Kind { verb: "PUT", part: "/manifests/", most: 30 },
];

#[derive(Clone, Copy)]
struct Step {
    kind: Kind,
    /// Which step of its kind, counting from 0.
    nth: usize,
}

pub struct Rig {
    pub berm: Cluster,
    bucket: Bucket,
    /// A client of the API whose steps are faulted.
    client: Client,
    /// What [`Self::arm`] brings about in this round, and where.
    fault: Fault,
    step: Step,
    /// The name of the faulted step, once the fault has struck in this round.
    hit: Arc<Mutex<Option<String>>>,
    must_restart_worker: bool,
}

impl Rig {
    fn taps(&self) -> [&Tap; 2] {
        [&self.bucket.tap, self.berm.database.tap()]
    }

    pub fn get(&self, path: &str) -> Value {
        self.berm.get(path).data(200)
    }

    pub fn write(&self, path: &str, content: &str) {
        self.berm
            .request("PUT", &format!("{path}/files/f"))
            .json(&json!({ "content": content }))
            .send()
            .expect(200);
    }

    pub fn stop(&self, path: &str) {
        self.berm.post(&format!("{path}/stop"), json!({})).send().expect(200);
    }

    /// The content of `f` that the store has, for a sandbox that is stopped.
    pub fn stored(&self, path: &str) -> String {
        clear_cache(&self.berm, 1);
        let reply = self
            .berm
            .request("GET", &format!("{path}/files/f"))
            .header("Accept", "application/octet-stream")
            .send();
        String::from_utf8(reply.bytes).unwrap()
    }

    /// From now on, the round's step meets the round's fault.
    pub fn arm(&mut self) {
        let Self { fault, step: Step { kind: Kind { verb, part, .. }, nth }, .. } = *self;
        self.must_restart_worker = fault == Fault::EndsTheWorker;
        let seen = Arc::new(AtomicUsize::new(0));
        for tap in self.taps() {
            let seen = seen.clone();
            let hit = self.hit.clone();
            let worker = self.berm.worker(1).pid.clone();
            tap.on_steps(move |name| {
                if !name.starts_with(verb) || !name.contains(part) {
                    return Fate::Pass;
                }
                let position = seen.fetch_add(1, SeqCst);
                if position != nth {
                    return Fate::Pass;
                }
                *hit.lock().unwrap() = Some(name.to_owned());
                match fault {
                    Fault::Fails if name == "COMMIT" => Fate::Cut,
                    Fault::Fails => Fate::Refuse(403),
                    Fault::GoesUnanswered => Fate::LoseAnswer,
                    Fault::EndsTheWorker => {
                        worker.signal(Signal::KILL);
                        Fate::Pass
                    }
                }
            });
        }
    }

    /// Restarts the worker, once the fault has killed it.
    pub fn revive(&mut self) {
        if self.must_restart_worker && self.hit.lock().unwrap().is_some() {
            self.must_restart_worker = false;
            self.berm.kill_worker(1);
            self.berm.start_worker(1);
        }
    }

    pub fn disarm(&mut self) {
        for tap in self.taps() {
            tap.pass_all();
        }
        self.revive();
    }

    /// Makes a request with the round's fault, and retries as a careful client would. Returns the job that
    /// succeeded in the end.
    pub fn attempt(&mut self, path: &str, body: Value) -> Value {
        self.arm();
        let job = wait_for("a job that succeeds", || {
            let key = berm_types::id::random_text(20);
            let send =
                || self.client.post(path, body.clone()).key(&key).header("Prefer", "respond-async").send();
            let accepted =
                wait_for("the request to be accepted", || Some(send()).filter(|reply| reply.status != 503));
            let id = accepted.data(202)["id"].take();
            let job = wait_for("the job to end", || {
                self.revive();
                Some(self.berm.job(text(&id))).filter(|job| !job["finishedAt"].is_null())
            });
            let may_fail = self.fault == Fault::Fails && job["error"]["code"] == "checkpoint_failed";
            assert!(job["status"] == "succeeded" || may_fail, "{:?} at {:?}: {job}", self.fault, self.hit);
            if may_fail { None } else { Some(job) }
        });
        self.disarm();
        job
    }
}

/// Calls `round` once for each fault at each step, on the sandbox whose path `create` returns. `round` is
/// given that path, and a new content for the file `f`.
pub fn each_step(setup: Setup, create: fn(&Client) -> String, round: fn(&mut Rig, &str, &str)) {
    let bucket = Bucket::start();
    let complaints = [r#""level":"WARN""#];
    let setup = setup.with_small_image().workers(0).expecting(&complaints);
    let mut berm = bucket.behind(setup).start();
    // Only the worker and the second API reach Postgres through the tap.
    berm.set("DATABASE_URL", berm.database.tapped_url());
    berm.start_worker(1);
    let client = berm.start_api("tapped");
    let mut rig = Rig {
        berm,
        bucket,
        client,
        fault: Fault::Fails,
        step: Step { kind: KINDS[0], nth: 0 },
        hit: Arc::default(),
        must_restart_worker: false,
    };
    let path = create(&rig.berm);
    let mut hits = 0;
    for kind in KINDS {
        let Kind { verb, part, most } = kind;
        for nth in 0..most {
            let step = Step { kind, nth };
            let mut is_hit = false;
            for fault in faults_for(hits) {
                rig.fault = fault;
                rig.step = step;
                let content = format!("{fault:?} at {verb} {part} {nth}");
                println!("{content}");
                round(&mut rig, &path, &content);
                is_hit |= rig.hit.lock().unwrap().take().is_some();
            }
            if !is_hit {
                // The job has no more steps of this kind.
                break;
            }
            hits += 1;
        }
    }
    assert!(hits > 5, "only {hits} steps were seen");

    verify(&rig.berm);
    rig.berm.request("DELETE", &path).send().expect(200);
    rig.berm.set("GRACE_SECONDS", 0);
    rig.berm.set("GARBAGE_SECONDS", 1);
    rig.berm.start_scheduler("collector");
    wait_until("nothing to be left", || {
        rig.berm.guests(1).is_empty()
            && rig.berm.volumes(1, "live").is_empty()
            && rig.bucket.sandbox_data().is_empty()
    });
}
