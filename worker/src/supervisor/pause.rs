//! The first stage of a memory pause: the guest is halted, and equals its last checkpoint.

use std::time::Instant;

use anyhow::Result;
use berm_core::engine::checkpoints::CheckpointKind;
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, JobKind};
use berm_core::engine::sandboxes::{self, State};

use super::guest::Guest;
use super::needs::{self, Need};
use super::stop::Stop;
use super::{Supervisor, Turn};

impl Supervisor<'_> {
    /// Freezes the guest's processes and saves. Returns false, with all as it was, if it has a
    /// visitor or work has come meanwhile.
    pub(super) async fn prepare_pause(&self, guest: &Guest, reason: Reason) -> Result<bool> {
        if !self.host.visits.close_door_if_empty(&self.sandbox.id) && reason != Reason::Shutdown {
            return Ok(false);
        }
        let paused = async {
            // A guest that is saved has no processes to freeze.
            if !guest.is_saved().await? {
                guest.freeze_processes().await?;
                self.save_now(guest, CheckpointKind::Auto).await?;
            }
            fenced!(self.fenced_db, |db, sandbox| {
                let idle = jobs::queue(db, &sandbox.id).await?.iter().all(|job| job.kind == JobKind::Pause);
                let pausing = idle || reason == Reason::Shutdown || sandbox.state == State::Paused;
                if pausing {
                    sandboxes::transition(db, sandbox, State::Paused, reason, None).await?;
                }
                pausing
            })
        };
        let paused = paused.await;
        if !matches!(paused, Ok(true)) {
            guest.thaw_processes().await?;
            self.open_door(guest);
        }
        paused
    }

    /// Answers the jobs that need no guest, until one does or the pause is over.
    pub(super) async fn rest(&self, guest: &Guest) -> Result<Turn> {
        guest.set_suspended(true).await?;
        let mut woken = self.woken.clone();
        while !self.host.shutdown.is_cancelled() {
            woken.mark_unchanged();
            match fenced!(self.fenced_db, |db, sandbox| needs::next(db, sandbox).await?.1)? {
                Need::Nothing => tokio::select! {
                    _ = self.host.shutdown.run_until_cancelled(woken.changed()) => {}
                    error = guest.agent.closed() => return Err(error),
                },
                Need::Guest(reason) => {
                    guest.set_suspended(false).await?;
                    return self.resume(guest, reason).await.map(|()| Turn::Resume);
                }
                Need::Stop(stop) => return Ok(Turn::Stop(stop)),
                Need::Hibernation(stop) => return Ok(Turn::Hibernate(stop)),
            }
        }
        Ok(Turn::Hibernate(Stop { job: None, reason: Reason::Shutdown }))
    }

    /// The guest must run, with its processes still frozen. Until it has answered nothing counts
    /// as unsaved, so the jobs that wait survive its failure.
    pub(super) async fn resume(&self, guest: &Guest, reason: Reason) -> Result<()> {
        let began = Instant::now();
        guest.agent.refresh().await?;
        fenced!(self.fenced_db, |db, sandbox| {
            self.take_rules(db, sandbox).await?;
            sandboxes::transition(db, sandbox, State::Running, reason, None).await?;
            sandboxes::mark_unsaved(db, sandbox).await?
        })?;
        guest.thaw_processes().await?;
        metrics::histogram!("berm_resume_seconds").record(began.elapsed());
        Ok(())
    }
}
