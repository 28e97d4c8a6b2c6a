//! A second guest that reads an earlier checkpoint of a job's sandbox. The host never reads a volume itself.

use anyhow::Result;
use berm_core::engine::sandboxes::Sandbox;
use berm_types::id::SandboxId;

use super::context::JobContext;
use crate::disk::Volumes;
use crate::guest::Guest;

/// The guest comes first, so that it ends before its volume is removed.
pub struct EarlierGuest<'a> {
    pub guest: Guest,
    _sandbox: TemporarySandbox<'a>,
}

/// A sandbox that has no row. Dropping it removes its volume.
struct TemporarySandbox<'a> {
    volumes: &'a Volumes,
    sandbox: Sandbox,
}

impl Drop for TemporarySandbox<'_> {
    fn drop(&mut self) {
        self.volumes.remove(&self.sandbox.id, self.sandbox.epoch);
    }
}

impl<'a> EarlierGuest<'a> {
    /// An error of this guest must not end the sandbox's own, so the caller turns it into a plain failure.
    pub async fn start(cx: &JobContext<'a>, manifest: String) -> Result<Self> {
        let sandbox = Sandbox { id: SandboxId::random(), manifest: Some(manifest), ..cx.sandbox.clone() };
        let temporary = TemporarySandbox { volumes: &cx.host.volumes, sandbox };
        Ok(Self { guest: cx.launcher.start_once(&temporary.sandbox).await?, _sandbox: temporary })
    }
}
