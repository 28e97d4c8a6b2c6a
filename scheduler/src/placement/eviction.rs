//! Frees memory for waiting sandboxes, by hibernating or stopping idle sandboxes. A sandbox that waits for its
//! account's allowance displaces only sandboxes of that account.

use std::collections::HashMap;

use anyhow::Result;
use berm_core::engine::allowance::Footprint;
use berm_core::engine::capacity::{self, IdleSandbox, WaitingSandbox, WorkerMemory};
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::Profile;
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use berm_types::jobs::WaitingFor;
use sqlx::PgPool;

use super::waiting::{self, HeldBack, Waiting};
use crate::locking::try_lock_sandbox;
use crate::settings::Settings;

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let Waiting { for_workers, held_back } = waiting::find(pool, settings).await?;
    if for_workers.is_empty() && held_back.is_empty() {
        return Ok(());
    }
    let mut idle = capacity::evictable_sandboxes(pool).await?;
    let mut victims = Vec::new();
    if !held_back.is_empty() {
        victims = choose_within_accounts(&held_back, &capacity::releasing_sandboxes(pool).await?, &mut idle);
    }
    if !for_workers.is_empty() {
        let workers = capacity::workers_after_pending_stops(pool).await?;
        victims.extend(choose_victims(&for_workers, workers, idle));
    }

    for victim in victims {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &victim.id).await? else { continue };
        if sandbox.worker_id == Some(victim.worker_id) && jobs::queue(&mut db, &sandbox.id).await?.is_empty()
        {
            let work = match sandbox.spec.profile {
                Profile::App => Work::Stop { reason: Reason::Capacity },
                _ => Work::Pause { reason: Reason::Capacity, to_disk: true },
            };
            submit::submit_internal(&mut db, &sandbox, &work).await?;
            db.commit().await?;
        }
    }
    Ok(())
}

/// Takes from the front of `idle` the sandboxes that stand in the way of their own account's waiting sandboxes.
/// The `releasing` sandboxes count as gone.
fn choose_within_accounts(
    held_back: &[HeldBack],
    releasing: &[IdleSandbox],
    idle: &mut Vec<IdleSandbox>,
) -> Vec<IdleSandbox> {
    let footprint_of = |sandbox: &IdleSandbox| Footprint::new(sandbox.memory_mib, sandbox.cpus);
    let mut chosen = Vec::new();
    let mut allowances = HashMap::new();
    for HeldBack { sandbox, allowance, .. } in held_back {
        let allowance =
            allowances.entry((&sandbox.account_id, sandbox.isolation.as_str())).or_insert_with(|| {
                let mut allowance = allowance.clone();
                for other in releasing.iter().filter(|other| other.account_id == sandbox.account_id) {
                    allowance.give_back(footprint_of(other), other.isolation == sandbox.isolation);
                }
                allowance
            });
        let wanted = Footprint::new(sandbox.memory_mib, sandbox.cpus);
        while let Some(obstacle) = allowance.obstacle(wanted) {
            let is_in_the_way = |other: &IdleSandbox| {
                other.account_id == sandbox.account_id
                    && (obstacle != WaitingFor::FairShare || other.isolation == sandbox.isolation)
            };
            let Some(position) = idle.iter().position(is_in_the_way) else { break };
            let victim = idle.remove(position);
            allowance.give_back(footprint_of(&victim), victim.isolation == sandbox.isolation);
            chosen.push(victim);
        }
        allowance.take(wanted);
    }
    chosen
}

/// For each waiting sandbox, picks the worker that needs the fewest evictions, and takes the victims from
/// the front of `idle`. Nothing is evicted for a sandbox that would not fit even after all evictions.
fn choose_victims(
    waiting: &[WaitingSandbox],
    mut workers: Vec<WorkerMemory>,
    mut idle: Vec<IdleSandbox>,
) -> Vec<IdleSandbox> {
    let mut chosen = Vec::new();
    for sandbox in waiting {
        let suitable = workers.iter_mut().filter(|worker| worker.isolation == sandbox.isolation);
        let options = suitable.filter_map(|worker| Some((cost_of_fitting(sandbox, worker, &idle)?, worker)));
        if let Some((cost, worker)) = options.min_by_key(|(cost, _)| cost.evictions) {
            worker.free_mib = cost.free_mib_afterwards;
            chosen.extend(idle.extract_if(.., |other| other.worker_id == worker.id).take(cost.evictions));
        }
    }
    chosen
}

struct Cost {
    evictions: usize,
    free_mib_afterwards: i64,
}

/// `None` if the sandbox does not fit on the worker even with all idle sandboxes evicted.
fn cost_of_fitting(sandbox: &WaitingSandbox, worker: &WorkerMemory, idle: &[IdleSandbox]) -> Option<Cost> {
    let mut candidates = idle.iter().filter(|other| other.worker_id == worker.id);
    let mut cost =
        Cost { evictions: 0, free_mib_afterwards: worker.free_mib - i64::from(sandbox.memory_mib) };
    while cost.free_mib_afterwards < 0 {
        cost.free_mib_afterwards += i64::from(candidates.next()?.memory_mib);
        cost.evictions += 1;
    }
    Some(cost)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use berm_types::id::{AccountId, SandboxId, WorkerId};
    use berm_types::sandboxes::Isolation;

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
                WorkerMemory { memory_mib: 99, id: WorkerId::random(), isolation: Isolation::Container, free_mib: 99 },
                WorkerMemory { memory_mib: 99, id: here.clone(), isolation, free_mib: free },
            ];
            let idle = sizes.iter().map(|size| IdleSandbox {
                id: SandboxId::random(), account_id: AccountId::random(), worker_id: here.clone(), isolation, memory_mib: *size, cpus: 1,
            });
            let waiting: Vec<_> = wanted.iter().map(|size| WaitingSandbox {
                id: SandboxId::random(), account_id: AccountId::random(), isolation, memory_mib: *size,
                cpus: 1, held_back_by: None, share_mib: 0, is_overdue: false,
            }).collect();
            let chosen: Vec<_> = choose_victims(&waiting, workers, idle.collect()).iter().map(|it| it.memory_mib).collect();

            let room = |sizes: &[i32]| free as i32 + sizes.iter().sum::<i32>();
            let served = wanted.iter().fold(0, |sum, size| if sum + size <= room(&sizes) { sum + size } else { sum });
            prop_assert!(sizes.starts_with(&chosen) && room(&chosen) >= served);
            prop_assert!(chosen.split_last().is_none_or(|(_, fewer)| room(fewer) < served));
        }
    }
}
