//! Which of a sandbox's jobs may start next.

use sqlx::FromRow;

use crate::id::JobId;
use crate::jobs::JobKind;

/// An unfinished job, as far as order is concerned.
#[derive(Debug, Clone, PartialEq, FromRow)]
pub struct Place {
    pub id: JobId,
    pub kind: JobKind,
    /// Rises in the order of acceptance.
    pub seq: i64,
    pub running: bool,
    /// The restart after a lost guest.
    pub recovery: bool,
}

/// Jobs run one at a time, as accepted. Only a recovery goes first, because the jobs that wait
/// were accepted for a running sandbox: a stop among them must still commit and back up.
///
/// Cancelling and deleting are not in the queue at all, and so never wait.
pub fn next(queue: &[Place]) -> Option<&Place> {
    if queue.iter().any(|job| job.running) {
        return None;
    }
    queue.iter().min_by_key(|job| (!job.recovery, job.seq))
}

/// The job for the sandbox's worker to be at: the one that it has begun, else the next.
pub fn current(queue: &[Place]) -> Option<&Place> {
    queue.iter().find(|job| job.running).or_else(|| next(queue))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Debug, Clone)]
    enum Step {
        Accept {
            recovery: bool,
        },
        /// A delivery, which may be a duplicate or come at any time.
        Look,
        Finish,
        Cancel(usize),
        /// Rows come back from Postgres in any order.
        Shuffle(usize),
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let step = prop_oneof![
            3 => prop::bool::weighted(0.15).prop_map(|recovery| Step::Accept { recovery }),
            4 => Just(Step::Look),
            2 => Just(Step::Finish),
            1 => any::<usize>().prop_map(Step::Cancel),
            2 => any::<usize>().prop_map(Step::Shuffle),
        ];
        prop::collection::vec(step, 0..120)
    }

    /// Plays the steps, calling `check` with the queue and the rule's answer at each look.
    fn play(steps: Vec<Step>, mut check: impl FnMut(&[Place], Option<&Place>)) {
        let mut queue: Vec<Place> = Vec::new();
        for (seq, step) in (0..).zip(steps) {
            let length = queue.len().max(1);
            match step {
                Step::Accept { recovery } => {
                    queue.push(Place {
                        id: JobId::random(),
                        kind: JobKind::Start,
                        seq,
                        running: false,
                        recovery,
                    });
                }
                Step::Look => {
                    check(&queue, next(&queue));
                    let chosen = next(&queue).map(|job| job.seq);
                    queue.iter_mut().for_each(|job| job.running |= Some(job.seq) == chosen);
                }
                Step::Finish => queue.retain(|job| !job.running),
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
        fn jobs_run_one_at_a_time_and_at_most_once(steps in steps()) {
            let mut started = std::collections::HashSet::new();
            play(steps, |queue, chosen| {
                assert!(queue.iter().filter(|job| job.running).count() + chosen.iter().count() <= 1);
                assert!(chosen.is_none_or(|job| started.insert(job.seq)));
            });
        }

        #[test]
        fn requests_start_in_the_order_accepted(steps in steps()) {
            let mut started = Vec::new();
            play(steps, |_, chosen| started.extend(chosen.filter(|job| !job.recovery).map(|job| job.seq)));
            prop_assert!(started.is_sorted());
        }

        #[test]
        fn no_request_starts_while_a_recovery_waits(steps in steps()) {
            play(steps, |queue, chosen| {
                assert!(chosen.is_none_or(|job| job.recovery || queue.iter().all(|other| !other.recovery)));
            });
        }

        #[test]
        fn a_free_sandbox_with_waiting_jobs_starts_one(steps in steps()) {
            play(steps, |queue, chosen| {
                assert_eq!(chosen.is_some(), !queue.is_empty() && queue.iter().all(|job| !job.running));
            });
        }
    }
}
