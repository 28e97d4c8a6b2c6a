//! Keeps a sandbox's way out in step with its rows.

use std::convert::Infallible;
use std::sync::atomic::Ordering;

use anyhow::Result;
use berm_core::engine::events::{self, Reason};
use berm_core::engine::sandboxes::Sandbox;
use berm_core::network::Rules;
use sqlx::PgConnection;
use tokio::sync::mpsc;

use super::Supervisor;

impl Supervisor<'_> {
    /// Comes before a guest's processes run, and after each change.
    pub(super) async fn take_rules(&self, db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
        if sandbox.rules_changed || !self.has_rules.load(Ordering::SeqCst) {
            self.egress.rules.send_replace(Rules::take(db, &self.host.key, sandbox).await?);
            self.has_rules.store(true, Ordering::SeqCst);
        }
        Ok(())
    }

    pub(super) async fn record_refusals(
        &self,
        mut refusals: mpsc::Receiver<(Reason, String)>,
    ) -> Result<Infallible> {
        while let Some((reason, target)) = refusals.recv().await {
            fenced!(self.fenced_db, |db, sandbox| events::record_refusal(db, &sandbox.id, reason, &target)
                .await?)?;
        }
        std::future::pending().await
    }
}
