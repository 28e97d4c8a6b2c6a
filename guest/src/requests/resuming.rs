//! Readies a MicroVM for its memory to be saved, and lets it go on afterwards, perhaps as a fork.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use berm_protocol::agent::Resume;
use berm_sandbox_os::volume::Filesystem;
use tokio::task::spawn_blocking;

use super::Agent;
use crate::{microvm, sessions};

impl Agent {
    pub(super) async fn freeze_until_resume(&self) -> Result<()> {
        let _writes_blocked = self.block_writes().await;
        self.on_filesystem(Filesystem::freeze).await?;
        self.is_frozen_until_resume.store(true, SeqCst);
        Ok(())
    }

    pub(super) async fn resume(&self, resume: Resume) -> Result<()> {
        microvm::refresh(resume.now, resume.entropy)?;
        if self.is_frozen_until_resume.swap(false, SeqCst) {
            self.on_filesystem(Filesystem::thaw).await?;
        }
        if !resume.keeps_parked_command
            && let Some(command) = self.parked_command.take()
        {
            command.kill().await;
        }
        if self.owner.send_replace(resume.owner.clone()) != resume.owner {
            self.become_fork(resume).await.context("erase what belonged to the source")?;
        }
        Ok(())
    }

    async fn become_fork(&self, Resume { hostname, owner, processes, .. }: Resume) -> Result<()> {
        rustix::system::sethostname(hostname.as_bytes())?;
        if let Some(interceptor) = &self.interceptor {
            interceptor.set_hostname(&hostname);
        }
        self.processes.hand_over(processes);
        self.erase_inherited_sessions(owner).await
    }

    pub(super) async fn erase_inherited_sessions(&self, owner: String) -> Result<()> {
        let found_any = spawn_blocking(move || sessions::erase_inherited(&owner)).await??;
        // Root in a MicroVM could read deleted blocks from the device.
        if found_any && !self.in_container {
            self.on_filesystem(|filesystem| filesystem.flush().map(|_| filesystem.trim())).await?;
        }
        Ok(())
    }
}
