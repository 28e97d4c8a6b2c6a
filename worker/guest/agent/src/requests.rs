//! Answers each request of the worker.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use berm_guest::link::Channel;
use berm_guest::protocol::{DIFF_FILE_LIMIT, FREEZE_LIMIT, Input, Prepare, Reply, Request, STATE_DIR};
use berm_guest::volume::{Filesystem, release_reserve, take_reserve};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::children::Children;
use crate::diff::Base;
use crate::groups::Group;
use crate::{exec, machine, workdir};

/// With paths of up to 4 KiB, each tripled at worst by replacement characters, this many fit in
/// one message.
const CHANGES_PER_MESSAGE: usize = 64;

pub struct Agent {
    in_container: bool,
    children: Children,
    sandbox: OnceLock<Prepare>,
    /// Only in a MicroVM. The worker looks after a container's volume.
    filesystem: OnceLock<Arc<Filesystem>>,
    base: Arc<Base>,
    pub detaching: Notify,
}

impl Agent {
    pub fn new(in_container: bool) -> Result<Self> {
        Ok(Self {
            in_container,
            children: Children::start_reaping()?,
            sandbox: OnceLock::new(),
            filesystem: OnceLock::new(),
            detaching: Notify::new(),
            base: Arc::new(Base::new(Path::new(STATE_DIR))),
        })
    }

    pub async fn answer(self: Arc<Self>, mut channel: Channel) {
        let reply =
            self.perform(&mut channel).await.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
        channel.send(&reply).await.ok();
    }

    async fn perform(&self, channel: &mut Channel) -> Result<Reply> {
        let state = Path::new(STATE_DIR);
        match channel.receive().await? {
            Request::Prepare(sandbox) => {
                ensure!(self.sandbox.get().is_none(), "the sandbox is already prepared");
                if !self.in_container {
                    self.filesystem.set(Arc::new(machine::enter(&sandbox)?)).ok();
                }
                workdir::ensure(&sandbox).context("create the working folder")?;
                take_reserve(state);
                self.sandbox.set(sandbox).ok();
            }
            Request::Refresh { now, entropy } if !self.in_container => machine::refresh(now, entropy)?,
            Request::Refresh { .. } => {}
            Request::Detach => self.detaching.notify_one(),
            Request::SetProcessesFrozen(frozen) => {
                for group in Group::all()? {
                    group.set_frozen(frozen).await;
                }
            }
            Request::Exec(spec) => {
                let sandbox = self.sandbox.get().context("the sandbox is not prepared")?;
                let use_reserve = spec.use_reserve;
                if use_reserve {
                    release_reserve(state);
                }
                let exit = exec::run(spec, sandbox, &self.children, channel).await;
                if use_reserve {
                    take_reserve(state);
                }
                return exit.map(Reply::Exit);
            }
            Request::CountProcesses => {
                return Ok(Reply::Processes(Group::all()?.iter().map(|group| group.tasks() as u64).sum()));
            }
            Request::EndProcesses => {
                for group in Group::all()? {
                    group.kill().await;
                }
            }
            Request::Flush => return self.on_filesystem(Filesystem::flush).await.map(Reply::Written),
            Request::Freeze => {
                self.on_filesystem(Filesystem::freeze).await?;
                let held = tokio::time::timeout(FREEZE_LIMIT, async {
                    channel.send(&Reply::Done).await?;
                    channel.receive::<Input>().await
                })
                .await;
                self.on_filesystem(Filesystem::thaw).await?;
                held.context("the freeze passed its deadline")??;
            }
            Request::Rebase { dir } => {
                let base = self.base.clone();
                spawn_blocking(move || base.advance(Path::new(&dir))).await??;
            }
            Request::Diff { dir } => {
                let base = self.base.clone();
                let mut changes = spawn_blocking(move || base.advance(Path::new(&dir))).await??;
                let more = changes.len() > DIFF_FILE_LIMIT;
                changes.truncate(DIFF_FILE_LIMIT);
                for files in changes.chunks(CHANGES_PER_MESSAGE) {
                    channel.send(&Reply::Changes { files: files.to_vec(), more }).await?;
                }
            }
        }
        Ok(Reply::Done)
    }

    async fn on_filesystem<T: Send + 'static>(&self, step: fn(&Filesystem) -> Result<T>) -> Result<T> {
        let filesystem = self.filesystem.get().context("the agent holds no volume")?.clone();
        spawn_blocking(move || step(&filesystem)).await?
    }
}
