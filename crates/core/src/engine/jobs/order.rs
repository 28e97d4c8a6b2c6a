//! Which of a sandbox's jobs may start next.
//!
//! Jobs run one at a time, in the order of acceptance, with two exceptions:
//!
//! - Some of berm's own jobs go *ahead* of all queued jobs: the stop that takes a sandbox off its worker, and
//!   a recovery, because the queued jobs were accepted for a running sandbox.
//! - An *immediate* job overtakes a command or Run, and the jobs queued behind it.
//!
//! Cancelling and deleting bypass the queue, and so never wait.

use berm_types::id::JobId;
use berm_types::jobs::JobKind;

/// An unfinished job, as far as order is concerned.
#[derive(Debug, Clone, PartialEq)]
pub struct QueuedJob {
    pub id: JobId,
    pub kind: JobKind,
    /// Rises in the order of acceptance.
    pub seq: i64,
    pub running: bool,
    pub ahead: bool,
    pub immediate: bool,
}

/// A worker runs one loop per lane, so an immediate job can run beside an ordinary job.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lane {
    Ordinary,
    Immediate,
}

/// The sort key: running jobs first, then jobs that go ahead, then by acceptance.
fn rank(job: &QueuedJob) -> (bool, bool, i64) {
    (!job.running, !job.ahead, job.seq)
}

/// The job at the front of the queue, in either lane.
pub fn first(queue: &[QueuedJob]) -> Option<&QueuedJob> {
    queue.iter().min_by_key(|job| rank(job))
}

/// The job that a lane should work on: its running job, or else a job that may start now.
pub fn current(queue: &[QueuedJob], lane: Lane) -> Option<&QueuedJob> {
    let head = |immediate| queue.iter().filter(|job| job.immediate == immediate).min_by_key(|job| rank(job));
    let own = head(lane == Lane::Immediate)?;
    let Some(other) = head(lane != Lane::Immediate) else { return Some(own) };
    let may_overtake = lane == Lane::Immediate && other.kind.runs_user_code();
    let may_run = own.running || rank(own) < rank(other) || may_overtake;
    may_run.then_some(own)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Debug, Clone)]
    enum Step {
        Accept { kind: JobKind, ahead: bool, immediate: bool },
        Poll(Lane),
        Finish(Lane),
        Cancel(usize),
        Shuffle(usize),
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        use JobKind::*;
        let lane = || prop_oneof![Just(Lane::Ordinary), Just(Lane::Immediate)];
        let kinds = [
            (Command, false, false),
            (Stop, false, false),
            (Write, false, false),
            (Write, false, true),
            (Start, true, false),
        ];
        let accept = prop::sample::select(kinds.to_vec()).prop_map(|(kind, ahead, immediate)| Step::Accept {
            kind,
            ahead,
            immediate,
        });
        let step = prop_oneof![
            3 => accept,
            4 => lane().prop_map(Step::Poll),
            3 => lane().prop_map(Step::Finish),
            1 => (0..9usize).prop_map(Step::Cancel),
            1 => (0..9usize).prop_map(Step::Shuffle),
        ];
        prop::collection::vec(step, 0..80)
    }

    /// Calls `check` with the queue, and the job that starts, each time a lane polls.
    fn play(steps: Vec<Step>, mut check: impl FnMut(&[QueuedJob], Option<&QueuedJob>)) {
        let mut queue: Vec<QueuedJob> = Vec::new();
        for (seq, step) in (0..).zip(steps) {
            let length = queue.len().max(1);
            match step {
                Step::Accept { kind, ahead, immediate } => {
                    queue.push(QueuedJob {
                        id: JobId::random(),
                        kind,
                        seq,
                        running: false,
                        ahead,
                        immediate,
                    });
                }
                Step::Poll(lane) => {
                    let chosen = current(&queue, lane).filter(|job| !job.running).cloned();
                    check(&queue, chosen.as_ref());
                    queue.iter_mut().for_each(|job| job.running |= Some(&*job) == chosen.as_ref());
                }
                Step::Finish(lane) => {
                    queue.retain(|job| !(job.running && job.immediate == (lane == Lane::Immediate)))
                }
                Step::Cancel(index) => {
                    let target = queue.get(index % length).map(|job| job.seq);
                    queue.retain(|job| job.running || Some(job.seq) != target);
                }
                Step::Shuffle(index) if !queue.is_empty() => queue.swap(0, index % length),
                Step::Shuffle(_) => {}
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn jobs_start_once_and_only_an_immediate_one_starts_beside_user_code(steps in steps()) {
            let mut started = std::collections::HashSet::new();
            play(steps, |queue, chosen| {
                let Some(job) = chosen else { return };
                assert!(started.insert(job.seq));
                assert!(queue.iter().filter(|other| other.running).all(|other| job.immediate && other.kind.runs_user_code()));
            });
        }

        #[test]
        fn a_request_passes_only_if_it_is_immediate_and_user_code_is_ahead_of_all_that_it_passes(steps in steps()) {
            play(steps, |queue, chosen| {
                let Some(job) = chosen.filter(|job| !job.ahead) else { return };
                let passed: Vec<_> = queue.iter().filter(|other| other.seq < job.seq).collect();
                if let Some(foremost) = passed.iter().min_by_key(|other| rank(other)) {
                    assert!(job.immediate && foremost.kind.runs_user_code() && passed.iter().all(|other| !other.immediate));
                }
            });
        }

        #[test]
        fn no_request_starts_in_an_idle_sandbox_while_a_recovery_waits(steps in steps()) {
            play(steps, |queue, chosen| {
                let must_wait = queue.iter().any(|job| job.ahead) && queue.iter().all(|job| !job.running);
                assert!(chosen.is_none_or(|job| job.ahead || !must_wait));
            });
        }

        #[test]
        fn some_lane_always_has_the_first_job(steps in steps()) {
            play(steps, |queue, _| {
                assert!([Lane::Ordinary, Lane::Immediate].iter().any(|lane| current(queue, *lane) == first(queue)));
            });
        }
    }
}
