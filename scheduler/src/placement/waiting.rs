//! Tells the sandboxes that wait for a worker's memory from those that wait for their own account's allowance.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use berm_core::engine::allowance::{Allowance, Footprint};
use berm_core::engine::capacity::{self, WaitingSandbox};
use berm_types::jobs::WaitingFor;
use sqlx::PgPool;

use crate::locking::BATCH_SIZE;
use crate::settings::Settings;

/// Both lists are in the order in which the sandboxes should be served.
#[derive(Default)]
pub struct Waiting {
    /// Their accounts may start all of these.
    pub for_workers: Vec<WaitingSandbox>,
    pub held_back: Vec<HeldBack>,
}

pub struct HeldBack {
    pub sandbox: WaitingSandbox,
    pub obstacle: WaitingFor,
    /// The account's allowance once its sandboxes in [`Waiting::for_workers`] have started.
    pub allowance: Allowance,
}

/// One account's sandboxes of one isolation, as far as they have been looked at.
struct AccountQueue {
    allowance: Allowance,
    /// Once a sandbox is held back, so are all later ones. Otherwise small sandboxes could starve a large one.
    obstacle: Option<WaitingFor>,
}

pub async fn find(pool: &PgPool, settings: &Settings) -> Result<Waiting> {
    let mut waiting = Waiting::default();
    let mut queues = HashMap::new();
    for sandbox in capacity::waiting_sandboxes(pool, settings.turn_duration(), BATCH_SIZE).await? {
        let queue = match queues.entry((sandbox.account_id.clone(), sandbox.isolation.as_str())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let allowance =
                    Allowance::read(&mut *pool.acquire().await?, &sandbox.account_id, sandbox.isolation)
                        .await?;
                new.insert(AccountQueue { allowance, obstacle: None })
            }
        };
        let footprint = Footprint::new(sandbox.memory_mib, sandbox.cpus);
        queue.obstacle = queue.obstacle.or(queue.allowance.obstacle(footprint));
        match queue.obstacle {
            Some(obstacle) => {
                waiting.held_back.push(HeldBack { sandbox, obstacle, allowance: queue.allowance.clone() })
            }
            None => {
                queue.allowance.take(footprint);
                waiting.for_workers.push(sandbox);
            }
        }
    }
    Ok(waiting)
}
