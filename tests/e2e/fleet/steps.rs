//! Each step of a lifecycle job, failed and repeated in turn. A step is a commit in Postgres or a
//! request to the store, by the API or the worker. Each step meets one of the faults, and every fault if
//! `BERM_TEST_EVERY_FAULT` is set.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use berm_harness::{Bucket, Client, Cluster, Fate, Setup, Tap, column, text, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{clear_cache, verify};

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

struct Outcome {
    /// The job that succeeded in the end.
    job: Value,
    /// Whether the job had the step that was to be faulted.
    is_hit: bool,
}

struct Rig {
    berm: Cluster,
    bucket: Bucket,
    /// A client of the API whose steps are faulted.
    client: Client,
}

impl Rig {
    fn taps(&self) -> [&Tap; 2] {
        [&self.bucket.tap, self.berm.database.tap()]
    }

    fn get(&self, path: &str) -> Value {
        self.berm.get(path).data(200)
    }

    fn write(&self, path: &str, content: &str) {
        self.berm
            .request("PUT", &format!("{path}/files/f"))
            .json(&json!({ "content": content }))
            .send()
            .expect(200);
    }

    fn stop(&self, path: &str) {
        self.berm.post(&format!("{path}/stop"), json!({})).send().expect(200);
    }

    /// The content of `f` that the store has, for a sandbox that is stopped.
    fn stored(&self, path: &str) -> String {
        clear_cache(&self.berm, 1);
        let reply = self
            .berm
            .request("GET", &format!("{path}/files/f"))
            .header("Accept", "application/octet-stream")
            .send();
        String::from_utf8(reply.bytes).unwrap()
    }

    /// Makes a request with the fault at this step, and retries as a careful client would.
    fn attempt(&mut self, path: &str, body: &Value, fault: Fault, step: Step) -> Outcome {
        let Kind { verb, part, .. } = step.kind;
        let nth = step.nth;
        let seen = Arc::new(AtomicUsize::new(0));
        // The name of the faulted step, once the fault has struck.
        let hit = Arc::new(Mutex::new(None));
        for tap in self.taps() {
            let seen = seen.clone();
            let hit = hit.clone();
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
        // Restarts the worker once, after the fault has killed the worker.
        let mut needs_restart = fault == Fault::EndsTheWorker;
        let mut revive = |berm: &mut Cluster| {
            if needs_restart && hit.lock().unwrap().is_some() {
                needs_restart = false;
                berm.kill_worker(1);
                berm.start_worker(1);
            }
        };
        let job = wait_for("a job that succeeds", || {
            let key = berm_types::id::random_text(20);
            let send =
                || self.client.post(path, body.clone()).key(&key).header("Prefer", "respond-async").send();
            let accepted =
                wait_for("the request to be accepted", || Some(send()).filter(|reply| reply.status != 503));
            let id = accepted.data(202)["id"].take();
            let job = wait_for("the job to end", || {
                revive(&mut self.berm);
                Some(self.berm.job(text(&id))).filter(|job| !job["finishedAt"].is_null())
            });
            let may_fail = fault == Fault::Fails && job["error"]["code"] == "checkpoint_failed";
            assert!(job["status"] == "succeeded" || may_fail, "{fault:?} at {hit:?}: {job}");
            if may_fail { None } else { Some(job) }
        });
        for tap in self.taps() {
            tap.pass_all();
        }
        revive(&mut self.berm);
        let hit = hit.lock().unwrap().take();
        println!("{path}: step {:?} {fault:?}: {hit:?}", (verb, part, nth));
        Outcome { job, is_hit: hit.is_some() }
    }
}

/// Posts a body to a route below the sandbox's path, with the round's fault. Returns the job that succeeded.
type Attempt<'a> = &'a mut dyn FnMut(&mut Rig, &str, Value) -> Value;

/// Calls `round` once for each fault at each step, on the sandbox whose path `create` returns. `round` is
/// given that path, a new content for the file `f`, and a way to make the request that is faulted.
fn each_step(create: fn(&Client) -> String, round: fn(&mut Rig, &str, &str, Attempt)) {
    let bucket = Bucket::start();
    let complaints = [r#""level":"WARN""#];
    let setup = Setup::containers().with_small_image().workers(0).expecting(&complaints);
    let mut berm = bucket.behind(setup).start();
    // Only the worker and the second API reach Postgres through the tap.
    berm.set("DATABASE_URL", berm.database.tapped_url());
    berm.start_worker(1);
    let client = berm.start_api("tapped");
    let mut rig = Rig { berm, bucket, client };
    let path = create(&rig.berm);
    let mut hits = 0;
    for kind in KINDS {
        let Kind { verb, part, most } = kind;
        for nth in 0..most {
            let step = Step { kind, nth };
            let mut is_hit = false;
            for fault in faults_for(hits) {
                let mut attempt = |rig: &mut Rig, rest: &str, body: Value| {
                    let outcome = rig.attempt(&format!("{path}{rest}"), &body, fault, step);
                    is_hit |= outcome.is_hit;
                    outcome.job
                };
                let content = format!("{fault:?} at {verb} {part} {nth}");
                round(&mut rig, &path, &content, &mut attempt);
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

fn environment(berm: &Client) -> String {
    berm.environment().path
}

fn app(berm: &Client) -> String {
    berm.app().path
}

fn checkpoint(rig: &Rig, path: &str) -> Value {
    rig.berm.post(&format!("{path}/checkpoints"), json!({})).send().data(201)["id"].take()
}

/// How many checkpoints of a kind are newer than `since`.
fn count_newer(rig: &Rig, path: &str, kind: &str, since: &Value) -> usize {
    let all = rig.get(&format!("{path}/checkpoints"));
    let newer = all.as_array().unwrap().iter().take_while(|checkpoint| checkpoint["id"] != *since);
    newer.filter(|checkpoint| checkpoint["kind"] == kind).count()
}

fn count_commits(rig: &Rig, path: &str) -> usize {
    let page = rig.berm.get(&format!("{path}/commits?limit=100")).expect(200);
    page["results"].as_array().unwrap().len()
}

fn check_and_delete(rig: &Rig, child: &Value, content: &str) {
    let child = format!("/v1/environments/{}", text(child));
    assert_eq!(rig.stored(&child), content);
    rig.berm.request("DELETE", &child).send().expect(200);
}

#[test]
fn each_step_of_a_start_can_fail_or_be_repeated() {
    each_step(environment, |rig, path, content, attempt| {
        rig.write(path, content);
        rig.stop(path);
        clear_cache(&rig.berm, 1);
        attempt(rig, "/start", json!({}));
        assert_eq!(rig.get(&format!("{path}/files/f"))["content"], content);
        assert_eq!(rig.berm.guests(1).len(), 1);
        assert_eq!(rig.berm.volumes(1, "live").len(), 1);
    });
}

#[test]
fn each_step_of_a_checkpoint_can_fail_or_be_repeated() {
    each_step(environment, |rig, path, content, attempt| {
        let before = checkpoint(rig, path);
        rig.write(path, content);
        let made = attempt(rig, "/checkpoints", json!({}))["result"]["data"]["id"].take();
        assert_eq!(count_newer(rig, path, "manual", &before), 1);
        let fork = rig.berm.post(&format!("{path}/forks"), json!({ "name": "x", "snapshotId": made }));
        let child = fork.fresh_key().send().data(201)["id"].take();
        check_and_delete(rig, &child, content);
    });
}

#[test]
fn each_step_of_a_stop_can_fail_or_be_repeated() {
    each_step(app, |rig, path, content, attempt| {
        // The first stop also lists the template's commit.
        let before = count_commits(rig, path).max(1);
        rig.write(path, content);
        let job = attempt(rig, "/stop", json!({}));
        assert_eq!(job["result"]["sandbox_status"], "stopped");
        assert!(rig.berm.guests(1).is_empty() && rig.berm.volumes(1, "live").is_empty());
        assert_eq!(count_commits(rig, path), before + 1);
        assert_eq!(rig.stored(path), content);
    });
}

#[test]
fn each_step_of_a_fork_can_fail_or_be_repeated() {
    each_step(environment, |rig, path, content, attempt| {
        rig.write(path, content);
        let child = attempt(rig, "/forks", json!({ "name": "x" }))["result"]["data"]["id"].take();
        assert_eq!(column(&rig.get("/v1/environments"), "name"), ["x", "test"]);
        check_and_delete(rig, &child, content);
    });
}

#[test]
fn each_step_of_a_rollback_can_fail_or_be_repeated() {
    each_step(environment, |rig, path, content, attempt| {
        rig.write(path, content);
        let target = checkpoint(rig, path);
        rig.write(path, "later");
        attempt(rig, "/rollbacks", json!({ "snapshotId": target }));
        assert_eq!(count_newer(rig, path, "rollback", &target), 1);
        assert_eq!(rig.stored(path), content);
    });
}
