//! How much more memory and how many more CPUs an account's sandboxes may hold.
//!
//! A sandbox holds both from its placement until it hibernates or stops. Two things bound the total: the limits
//! that the operator has set, and the account's fair share. A running job is never ended to make room, so the
//! share keeps some of the fleet's memory out of each account's reach in advance.

use anyhow::Result;
use berm_types::id::{AccountId, SandboxId};
use berm_types::jobs::WaitingFor;
use berm_types::sandboxes::Isolation;
use sqlx::PgConnection;

/// One part in this many of the fleet's memory is kept for other accounts.
const RESERVE_DIVISOR: i64 = 10;
/// On a small fleet, the reserve is enough for a sandbox of the default size, but at most half of the fleet.
const MIN_RESERVE_MIB: i64 = 2048;

/// What some sandboxes hold, or would hold.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Footprint {
    pub memory_mib: i64,
    pub cpus: i64,
}

impl Footprint {
    pub fn new(memory_mib: i32, cpus: i32) -> Self {
        Self { memory_mib: memory_mib.into(), cpus: cpus.into() }
    }
}

/// An account's position in the part of the fleet that has one isolation.
#[derive(Debug, Clone, Default)]
pub struct Allowance {
    limit_memory_mib: Option<i64>,
    limit_cpus: Option<i64>,
    /// `None` if the installation has only one account.
    fair_share_mib: Option<i64>,
    /// With any isolation.
    held: Footprint,
    held_with_this_isolation_mib: i64,
}

impl Allowance {
    /// The result stays true only while the transaction holds the placement lock.
    pub async fn read(db: &mut PgConnection, account: &AccountId, isolation: Isolation) -> Result<Self> {
        let row = sqlx::query!(
            r#"SELECT limit_memory_mib, limit_cpus::bigint, fleet_mib, held.memory_mib, held.cpus, isolation_mib
            FROM accounts a, LATERAL (
                SELECT sum(memory_mib) AS fleet_mib FROM workers
                WHERE status = 'ready' AND isolation = $2 AND EXISTS (SELECT FROM accounts WHERE id <> $1)
            ) fleet, LATERAL (
                SELECT sum(memory_mib) AS memory_mib, sum(cpus) AS cpus,
                    sum(memory_mib) FILTER (WHERE isolation = $2) AS isolation_mib
                FROM sandboxes WHERE account_id = $1 AND worker_id IS NOT NULL
                    AND num_nonnulls(limit_memory_mib, limit_cpus, fleet_mib) > 0
            ) held
            WHERE a.id = $1"#,
            account.as_str(),
            isolation.as_str()
        );
        let row = row.fetch_one(db).await?;
        Ok(Self {
            limit_memory_mib: row.limit_memory_mib,
            limit_cpus: row.limit_cpus,
            fair_share_mib: row.fleet_mib.map(fair_share_of),
            held: Footprint { memory_mib: row.memory_mib.unwrap_or(0), cpus: row.cpus.unwrap_or(0) },
            held_with_this_isolation_mib: row.isolation_mib.unwrap_or(0),
        })
    }

    /// What keeps a sandbox of this size from starting. An account that holds nothing may always start one
    /// sandbox, so that its files can be read even under a limit that is smaller than the sandbox.
    pub fn obstacle(&self, wanted: Footprint) -> Option<WaitingFor> {
        let exceeds = |limit: Option<i64>, held: i64, more: i64| {
            held > 0 && limit.is_some_and(|limit| held + more > limit)
        };
        if exceeds(self.limit_memory_mib, self.held.memory_mib, wanted.memory_mib) {
            Some(WaitingFor::AccountMemory)
        } else if exceeds(self.limit_cpus, self.held.cpus, wanted.cpus) {
            Some(WaitingFor::AccountCpus)
        } else if exceeds(self.fair_share_mib, self.held_with_this_isolation_mib, wanted.memory_mib) {
            Some(WaitingFor::FairShare)
        } else {
            None
        }
    }

    /// Counts a sandbox with this allowance's isolation as started.
    pub fn take(&mut self, footprint: Footprint) {
        self.held.memory_mib += footprint.memory_mib;
        self.held.cpus += footprint.cpus;
        self.held_with_this_isolation_mib += footprint.memory_mib;
    }

    /// Counts a sandbox as stopped.
    pub fn give_back(&mut self, footprint: Footprint, has_this_isolation: bool) {
        self.held.memory_mib -= footprint.memory_mib;
        self.held.cpus -= footprint.cpus;
        if has_this_isolation {
            self.held_with_this_isolation_mib -= footprint.memory_mib;
        }
    }
}

fn fair_share_of(fleet_mib: i64) -> i64 {
    fleet_mib - (fleet_mib / RESERVE_DIVISOR).max(MIN_RESERVE_MIB).min(fleet_mib / 2)
}

/// Notes why the sandbox waits, or with `None` that its account's allowance has room for it. Skips a sandbox that
/// another transaction has locked.
pub async fn set_held_back(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    obstacle: Option<WaitingFor>,
) -> Result<()> {
    sqlx::query!(
        "UPDATE sandboxes SET held_back_by = $2 WHERE id = (
            SELECT id FROM sandboxes
            WHERE id = $1 AND held_back_by IS DISTINCT FROM $2 AND worker_id IS NULL
            FOR NO KEY UPDATE SKIP LOCKED
        )",
        sandbox.as_str(),
        obstacle.map(WaitingFor::as_str)
    )
    .execute(db)
    .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn several_sandboxes_never_pass_a_limit_or_take_the_reserve(
            limit_memory_mib in prop::option::of(128..20_000i64),
            limit_cpus in prop::option::of(1..16i64),
            fleet_mib in 512..100_000i64,
            sizes in prop::collection::vec((128..8192, 1..8), 1..30),
        ) {
            let fair_share_mib = Some(fair_share_of(fleet_mib));
            let mut allowance = Allowance { limit_memory_mib, limit_cpus, fair_share_mib, ..Allowance::default() };
            let mut started = 0;
            for (memory_mib, cpus) in sizes {
                if allowance.obstacle(Footprint::new(memory_mib, cpus)).is_none() {
                    allowance.take(Footprint::new(memory_mib, cpus));
                    started += 1;
                }
            }
            prop_assert!(started >= 1);
            if started > 1 {
                prop_assert!(limit_memory_mib.is_none_or(|limit| allowance.held.memory_mib <= limit));
                prop_assert!(limit_cpus.is_none_or(|limit| allowance.held.cpus <= limit));
                prop_assert!(fleet_mib - allowance.held.memory_mib >= (fleet_mib / 2).min(2048));
            }
        }
    }
}
