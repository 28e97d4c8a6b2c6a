//! Keeps a sandbox's egress in step with its rows.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use berm_core::db::root_key::RootKey;
use berm_core::engine::events;
use berm_core::engine::sandboxes::Sandbox;
use berm_core::environments::network_rules::Rules;
use sqlx::PgConnection;
use tokio::sync::mpsc;

use crate::egress::{Egress, Refusal};
use crate::fenced_db::FencedDb;

pub struct Network<'a> {
    egress: Arc<Egress>,
    key: &'a RootKey,
    has_rules: AtomicBool,
}

impl<'a> Network<'a> {
    pub fn new(egress: Arc<Egress>, key: &'a RootKey) -> Self {
        Self { egress, key, has_rules: false.into() }
    }

    /// Call before a guest's processes run, and after each change of the rules.
    pub async fn load_rules(&self, db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
        if sandbox.rules_changed || !self.has_rules.load(Ordering::SeqCst) {
            self.egress.rules.send_replace(Rules::load(db, self.key, sandbox).await?);
            self.has_rules.store(true, Ordering::SeqCst);
        }
        Ok(())
    }
}

/// Records each refused connection as an event of the sandbox.
pub async fn record_refusals(
    fenced_db: &FencedDb,
    mut refusals: mpsc::Receiver<Refusal>,
) -> Result<Infallible> {
    while let Some(Refusal { reason, target }) = refusals.recv().await {
        fenced!(fenced_db, |db, sandbox| events::record_refusal(db, &sandbox.id, reason, &target).await?)?;
    }
    std::future::pending().await
}
