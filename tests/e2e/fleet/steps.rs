//! Each step of a lifecycle job, failed and repeated in turn. A step is a commit in Postgres or a
//! request to the store, by the API or the worker.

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
    /// It has its effect, and its maker does not hear of that.
    GoesUnanswered,
    /// The worker dies as it is made.
    EndsTheWorker,
}

/// The kinds of step: how one begins, what it names, and how many of them in one job are tried. A job
/// reads any number of packs, all in one way.
const KINDS: [(&str, &str, usize); 5] = [
    ("COMMIT", "", 30),
    ("GET", "/manifests/", 30),
    ("GET", "/packs/", 2),
    ("PUT", "/packs/", 30),
    ("PUT", "/manifests/", 30),
];

/// A kind, and which of that kind.
type Step = (&'static str, &'static str, usize);

struct Rig {
    berm: Cluster,
    bucket: Bucket,
    /// Of the API whose steps are faulted.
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

    /// What the store has, for a sandbox that is stopped.
    fn stored(&self, path: &str) -> String {
        clear_cache(&self.berm, 1);
        let reply = self
            .berm
            .request("GET", &format!("{path}/files/f"))
            .header("Accept", "application/octet-stream")
            .send();
        String::from_utf8(reply.bytes).unwrap()
    }

    /// Makes a request as a careful client would, with the fault at this step. Returns the job that
    /// succeeded, and whether there was such a step.
    fn attempt(
        &mut self,
        path: &str,
        body: &Value,
        fault: Fault,
        step @ (verb, part, nth): Step,
    ) -> (Value, bool) {
        let (seen, hit) = (Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(None)));
        for tap in self.taps() {
            let (seen, hit, worker) = (seen.clone(), hit.clone(), self.berm.worker(1).pid.clone());
            tap.on_steps(move |name| {
                if !name.starts_with(verb) || !name.contains(part) || seen.fetch_add(1, SeqCst) != nth {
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
        let mut is_dead = fault == Fault::EndsTheWorker;
        let mut revive = |berm: &mut Cluster| {
            if is_dead && hit.lock().unwrap().is_some() {
                is_dead = false;
                berm.kill_worker(1);
                berm.start_worker(1);
            }
        };
        let job = wait_for("a job that succeeds", || {
            let key = berm_types::id::random_text(20);
            let send =
                || self.client.post(path, body.clone()).key(&key).header("Prefer", "respond-async").send();
            let id =
                wait_for("the request to be accepted", || Some(send()).filter(|reply| reply.status != 503))
                    .data(202)["id"]
                    .take();
            let job = wait_for("the job to end", || {
                revive(&mut self.berm);
                Some(self.berm.job(text(&id))).filter(|job| !job["finishedAt"].is_null())
            });
            let may_fail = fault == Fault::Fails && job["error"]["code"] == "checkpoint_failed";
            assert!(job["status"] == "succeeded" || may_fail, "{fault:?} at {hit:?}: {job}");
            Some(job).filter(|_| !may_fail)
        });
        self.taps().iter().for_each(|tap| tap.pass_all());
        revive(&mut self.berm);
        let hit = hit.lock().unwrap().take();
        println!("{path}: step {step:?} {fault:?}: {hit:?}");
        (job, hit.is_some())
    }
}

type Attempt<'a> = &'a mut dyn FnMut(&mut Rig, &str, Value) -> Value;

/// `round` is given a new content for `f` each time, and a way to make the request that is faulted.
fn each_step(create: fn(&Client) -> String, round: fn(&mut Rig, &str, &str, Attempt)) {
    let (bucket, complaints) = (Bucket::start(), [r#""level":"WARN""#]);
    let mut berm = bucket.behind(Setup::containers().workers(0).expecting(&complaints)).start();
    berm.set("DATABASE_URL", berm.database.tapped_url());
    berm.start_worker(1);
    let mut rig = Rig { client: berm.start_api("tapped"), berm, bucket };
    let path = create(&rig.berm);
    for fault in [Fault::Fails, Fault::GoesUnanswered, Fault::EndsTheWorker] {
        let mut hits = 0;
        for (verb, part, most) in KINDS {
            let is_hit = |nth: &usize| {
                let mut is_hit = false;
                let mut attempt = |rig: &mut Rig, rest: &str, body: Value| {
                    let job;
                    (job, is_hit) = rig.attempt(&format!("{path}{rest}"), &body, fault, (verb, part, *nth));
                    job
                };
                round(&mut rig, &path, &format!("{fault:?} at {verb} {part} {nth}"), &mut attempt);
                is_hit
            };
            hits += (0..most).take_while(is_hit).count();
        }
        assert!(hits > 5, "only {hits} steps were seen");
    }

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

fn checkpoint(rig: &Rig, path: &str) -> Value {
    rig.berm.post(&format!("{path}/checkpoints"), json!({})).send().data(201)["id"].take()
}

/// How many checkpoints of a kind are newer than `since`.
fn count_newer(rig: &Rig, path: &str, kind: &str, since: &Value) -> usize {
    let all = rig.get(&format!("{path}/checkpoints"));
    all.as_array().unwrap().iter().take_while(|it| it["id"] != *since).filter(|it| it["kind"] == kind).count()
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
        assert_eq!((rig.berm.guests(1).len(), rig.berm.volumes(1, "live").len()), (1, 1));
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
        check_and_delete(rig, &fork.fresh_key().send().data(201)["id"], content);
    });
}

#[test]
fn each_step_of_a_stop_can_fail_or_be_repeated() {
    each_step(
        |berm| berm.app().path,
        |rig, path, content, attempt| {
            let commits = |rig: &Rig| {
                rig.berm.get(&format!("{path}/commits?limit=100")).expect(200)["results"]
                    .as_array()
                    .unwrap()
                    .len()
            };
            // The first stop also lists the template's commit.
            let before = commits(rig).max(1);
            rig.write(path, content);
            assert_eq!(attempt(rig, "/stop", json!({}))["result"]["sandbox_status"], "stopped");
            assert!(rig.berm.guests(1).is_empty() && rig.berm.volumes(1, "live").is_empty());
            assert_eq!((commits(rig), &*rig.stored(path)), (before + 1, content));
        },
    );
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
        assert_eq!((count_newer(rig, path, "rollback", &target), &*rig.stored(path)), (1, content));
    });
}
