//! Makes room for sandboxes that wait, by hibernating or stopping idle ones.

use anyhow::Result;
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, Work};
use berm_core::engine::placement::{self, Waiting};
use berm_core::engine::sandboxes::{Isolation, Profile};
use berm_core::id::{JobId, SandboxId, WorkerId};
use sqlx::{FromRow, PgPool};

use crate::Settings;

#[derive(Debug, Clone, FromRow)]
struct Worker {
    id: WorkerId,
    isolation: Isolation,
    /// Now, or once the stops and hibernations under way have ended.
    free_mib: i64,
}

#[derive(Debug, Clone, FromRow)]
struct Idle {
    id: SandboxId,
    worker_id: WorkerId,
    memory_mib: i32,
}

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let waiting = placement::waiting(pool, settings.turn_seconds, crate::BATCH).await?;
    if waiting.is_empty() {
        return Ok(());
    }
    let select = "SELECT id, isolation, free_mib + (
                      SELECT coalesce(sum(memory_mib), 0) FROM sandboxes s WHERE worker_id = w.id AND state <> 'hibernated'
                          AND (SELECT bool_and(kind = 'stop' OR work @> '{\"to_disk\": true}')
                               FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
                  ) AS free_mib FROM live_workers w WHERE spare_disk_mib > 0 OR id = ANY ($1)";
    let hosts: Vec<_> =
        waiting.iter().filter_map(|sandbox| sandbox.worker_id.as_ref().map(WorkerId::as_str)).collect();
    let workers = sqlx::query_as(select).bind(hosts).fetch_all(pool).await?;
    // The second's grace keeps an App through the gap between two requests of a busy client.
    let select = "SELECT id, worker_id, memory_mib FROM sandboxes s
                  WHERE worker_id IS NOT NULL AND (state = 'paused' OR state = 'running' AND active_at < now() - interval '1 s')
                      AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
                  ORDER BY state = 'paused' DESC, active_at";
    let idle = sqlx::query_as(select).fetch_all(pool).await?;

    for chosen in choose(&waiting, workers, idle) {
        let Some((mut db, sandbox)) = crate::lock(pool, &chosen.id).await? else { continue };
        if sandbox.worker_id == Some(chosen.worker_id) && jobs::queue(&mut db, &sandbox.id).await?.is_empty()
        {
            let work = match sandbox.spec.profile {
                Profile::App => Work::Stop { reason: Reason::Capacity },
                _ => Work::Pause { reason: Reason::Capacity, to_disk: true },
            };
            jobs::submit(&mut db, &sandbox, &JobId::random(), &work).await?;
            db.commit().await?;
        }
    }
    Ok(())
}

/// For each sandbox that waits, takes the worker on which the fewest must give way, from the front
/// of `idle`. None gives way for a sandbox that would not fit even then.
fn choose(waiting: &[Waiting], mut workers: Vec<Worker>, mut idle: Vec<Idle>) -> Vec<Idle> {
    let mut chosen = Vec::new();
    for sandbox in waiting {
        let suits = |worker: &&mut Worker| {
            worker.isolation == sandbox.isolation
                && sandbox.worker_id.as_ref().is_none_or(|id| *id == worker.id)
        };
        let cost = |worker: &Worker| {
            let mut left = worker.free_mib - i64::from(sandbox.memory_mib);
            let on_worker = idle.iter().filter(|other| other.worker_id == worker.id);
            let count =
                on_worker.map_while(|other| (left < 0).then(|| left += i64::from(other.memory_mib))).count();
            (left >= 0).then_some((count, left))
        };
        let options = workers.iter_mut().filter(suits).filter_map(|worker| Some((cost(worker)?, worker)));
        if let Some(((count, left), worker)) = options.min_by_key(|((count, _), _)| *count) {
            worker.free_mib = left;
            chosen.extend(idle.extract_if(.., |other| other.worker_id == worker.id).take(count));
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn just_enough_give_way_and_only_if_that_helps(
            free in 0..4i64,
            sizes in prop::collection::vec(1..4i32, 0..6),
            wanted in prop::collection::vec(1..8i32, 1..4),
        ) {
            let (here, isolation) = (WorkerId::random(), Isolation::Microvm);
            let workers = vec![
                Worker { id: WorkerId::random(), isolation: Isolation::Container, free_mib: 99 },
                Worker { id: here.clone(), isolation, free_mib: free },
            ];
            let idle = sizes.iter().map(|size| Idle { id: SandboxId::random(), worker_id: here.clone(), memory_mib: *size });
            let waiting: Vec<_> = wanted.iter().map(|size| Waiting {
                id: SandboxId::random(), account_id: berm_core::id::AccountId::random(), isolation, memory_mib: *size,
                worker_id: None, share_mib: 0, is_overdue: false,
            }).collect();
            let chosen: Vec<_> = choose(&waiting, workers, idle.collect()).iter().map(|it| it.memory_mib).collect();

            let room = |sizes: &[i32]| free as i32 + sizes.iter().sum::<i32>();
            let served = wanted.iter().fold(0, |sum, size| if sum + size <= room(&sizes) { sum + size } else { sum });
            prop_assert!(sizes.starts_with(&chosen) && room(&chosen) >= served);
            prop_assert!(chosen.split_last().is_none_or(|(_, fewer)| room(fewer) < served));
        }
    }
}
