//! What each kind of request needs of its account's credit and limits. Reads and deletes need nothing.

use anyhow::Result;
use berm_protocol::filesystem::PathChange;
use berm_types::events::Reason;
use sqlx::PgConnection;

use super::work::Work;
use crate::accounts::credit;
use crate::accounts::limits::{self, Terms};
use crate::engine::sandboxes::{Profile, Sandbox};
use crate::environments::e2b::ForkPurpose;
use crate::environments::forks::Fork;
use crate::environments::rollbacks::Rollback;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Demand {
    /// The sandbox is to run.
    Run,
    /// The sandbox is to run, and its files may grow.
    Write,
    /// The request will add sandboxes of the same size as this one.
    Create { new_sandboxes: i64 },
}

impl Demand {
    /// The transaction has already inserted the sandbox, so the account's count includes it.
    pub const JUST_CREATED: Self = Self::Create { new_sandboxes: 0 };

    pub fn of(work: &Work) -> Option<Self> {
        match work {
            Work::Start { reason: Reason::Request } | Work::Serve(_) | Work::Diff { .. } => Some(Self::Run),
            Work::Rollback(Rollback { memory: true, .. }) => Some(Self::Run),
            Work::ChangePaths { change: PathChange::Remove { .. }, .. } => None,
            Work::Command { .. }
            | Work::Run { .. }
            | Work::Spawn { .. }
            | Work::Write { .. }
            | Work::Import { .. }
            | Work::ChangePaths { .. }
            | Work::Checkpoint { memory: true, .. }
            | Work::Restore { .. } => Some(Self::Write),
            Work::Fork(Fork { e2b: Some(ForkPurpose::Sandbox { siblings, .. }), .. }) => {
                Some(Self::Create { new_sandboxes: 1 + siblings.len() as i64 })
            }
            Work::Fork(_) | Work::Deploy(_) => Some(Self::Create { new_sandboxes: 1 }),
            _ => None,
        }
    }
}

/// Fails with `platform_balance_insufficient` or `limit_reached`. Live production is never refused.
pub async fn require(db: &mut PgConnection, sandbox: &Sandbox, demand: Demand) -> Result<()> {
    let account = &sandbox.account_id;
    if sandbox.spec.profile == Profile::Production {
        return Ok(());
    }
    let Terms { limits, is_metered } = limits::terms(db, account).await?;
    if is_metered {
        credit::require(db, account, sandbox.spec.profile).await?;
    }
    limits::require_fit(&limits, sandbox.spec.resources)?;
    if demand != Demand::Run && limits.stored_bytes.is_some() {
        limits::require_free_storage(db, account).await?;
    }
    match demand {
        Demand::Create { new_sandboxes } => {
            limits::require_room_for_sandboxes(db, account, &limits, new_sandboxes).await
        }
        Demand::Run | Demand::Write => Ok(()),
    }
}
