//! Answers each request of the worker.

use std::io::Read;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::{DIFF_FILE_LIMIT, FREEZE_LIMIT, Input, Prepare, Reply, Request, STATE_DIR};
use berm_protocol::link::Channel;
use berm_protocol::masking::Masker;
use berm_sandbox_os::interceptor::{Interceptor, Sockets};
use berm_sandbox_os::volume::{Filesystem, release_reserve, take_reserve};
use futures::future::OptionFuture;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::children::Children;
use crate::diff::{self, Base, Report, Since};
use crate::files::{self, Workdir};
use crate::processes::{self, Processes};
use crate::server::Server;
use crate::wire::Wire;
use crate::{exec, machine, network, run_folders, sessions, terminal, warm_up};

/// With paths of up to 4 KiB, each five times as long at worst as text, this many fit in one message.
const CHANGES_PER_MESSAGE: usize = 32;

pub struct Agent {
    in_container: bool,
    children: Children,
    processes: Processes,
    sandbox: OnceLock<Prepare>,
    /// Both only in a MicroVM. The worker looks after a container's interceptor and volume.
    interceptor: Option<Interceptor>,
    filesystem: OnceLock<Arc<Filesystem>>,
    base: OnceLock<Base>,
    server: Server,
    pub detaching: Notify,
}

impl Agent {
    pub fn new(sockets: Option<Sockets>) -> Result<Self> {
        Ok(Self {
            in_container: sockets.is_none(),
            processes: if sockets.is_none() { Processes::OF_CONTAINER } else { Processes::OF_MICROVM },
            interceptor: sockets.map(Interceptor::new).transpose()?,
            server: Server::default(),
            children: Children::start_reaping()?,
            sandbox: OnceLock::new(),
            filesystem: OnceLock::new(),
            detaching: Notify::new(),
            base: OnceLock::new(),
        })
    }

    pub async fn answer(self: Arc<Self>, mut channel: Channel) {
        let request = channel.receive().await;
        let writer = match (&request, self.base.get()) {
            (
                Ok(Request::Edit(_) | Request::Exec(_) | Request::Terminal(..) | Request::StartServer(_)),
                Some(base),
            ) => Some(base.seal.admit_writer().await),
            _ => None,
        };
        match request {
            Ok(Request::Query(query)) => {
                Wire::answer(channel, move |wire| Workdir::open(self.sandbox()?)?.query(query, wire))
            }
            Ok(Request::Edit(edit)) => Wire::answer(channel, move |wire| {
                let _writer = writer;
                Workdir::open(self.sandbox()?)?.edit(edit, wire)
            }),
            Ok(Request::Diff(secrets)) => {
                Wire::answer(channel, move |wire| self.advance(Some(&secrets), wire))
            }
            Ok(Request::Rebase) => Wire::answer(channel, move |wire| self.advance(None, wire)),
            Ok(Request::WarmUp(sandbox)) if !self.in_container && self.sandbox.get().is_none() => {
                Wire::answer(channel, move |wire| warm_up::perform(&sandbox, wire))
            }
            Ok(Request::NextNetworkRequest) if let Some(interceptor) = &self.interceptor => {
                drop(network::offer(interceptor, channel).await)
            }
            Ok(Request::Connect) => drop(self.server.connect(channel).await),
            Ok(Request::Terminal(exec, size)) if let Ok(sandbox) = self.sandbox() => {
                drop(terminal::run(exec, size, sandbox, &self.children, channel).await)
            }
            Ok(request) => {
                let reply = self.perform(request, &mut channel).await.unwrap_or_else(Reply::from);
                drop(writer);
                channel.send(&reply).await.ok();
            }
            Err(_) => {}
        }
    }

    fn sandbox(&self) -> Result<&Prepare> {
        self.sandbox.get().context("the sandbox is not prepared")
    }

    /// With `secrets`, the changes are reported.
    fn advance(&self, secrets: Option<&[(String, String)]>, wire: &mut Wire) -> Result<Reply> {
        let (dir, base) =
            (Path::new(&self.sandbox()?.workdir), self.base.get().context("the sandbox has no diffs")?);
        let Report { mut changes, patch_error } = base.advance(
            dir,
            wire,
            |wire| {
                let quiet = base.seal.mark().filter(|_| !processes::any_exist() && diff::is_on_volume(dir));
                let mut touches = Vec::new();
                match self.filesystem.get() {
                    Some(filesystem) => touches = filesystem.take_written_paths(),
                    None => _ = wire.ask_for_content().and_then(|()| Ok(wire.read_to_end(&mut touches)?))?,
                }
                Ok(Since { quiet, touches })
            },
            secrets.map(|secrets| Masker::new(secrets.iter().map(|(name, value)| (name, value)))),
        )?;
        let more = changes.len() > DIFF_FILE_LIMIT;
        changes.truncate(DIFF_FILE_LIMIT);
        for files in changes.chunks(CHANGES_PER_MESSAGE) {
            // A mask may be longer than what it hides.
            let files = files
                .iter()
                .map(|(path, change)| (path[..path.floor_char_boundary(20 << 10)].into(), *change));
            wire.send(&Reply::Changes { files: files.collect(), more })?;
        }
        Ok(patch_error.map_or(Reply::Done, Reply::NoPatch))
    }

    async fn perform(&self, request: Request, channel: &mut Channel) -> Result<Reply> {
        let state = Path::new(STATE_DIR);
        match request {
            Request::Prepare(sandbox) => {
                ensure!(self.sandbox.get().is_none(), "the sandbox is already prepared");
                if !self.in_container {
                    self.filesystem.set(Arc::new(machine::enter(&sandbox)?)).ok();
                }
                files::clear_staging();
                files::ensure_workdir(&sandbox).context("create the working folder")?;
                // Root in a MicroVM could read deleted blocks from the device.
                if sessions::erase_inherited(&sandbox.owner)? && !self.in_container {
                    self.on_filesystem(|filesystem| filesystem.flush().map(|_| filesystem.trim())).await?;
                }
                network::prepare(&sandbox);
                self.interceptor.iter().for_each(|interceptor| interceptor.set_hostname(&sandbox.hostname));
                run_folders::restore().context("fill /run")?;
                take_reserve(state);
                if sandbox.is_diffed {
                    self.base.set(Base::open(state, sandbox.is_checkpoint)).ok();
                }
                self.sandbox.set(sandbox).ok();
            }
            Request::Refresh { now, entropy } if !self.in_container => machine::refresh(now, entropy)?,
            Request::Refresh { .. } => {}
            Request::Detach => self.detaching.notify_one(),
            Request::SetProcessesFrozen(true) => self.processes.freeze(self.sandbox()?.task_limits).await?,
            Request::SetProcessesFrozen(false) => self.processes.thaw()?,
            Request::Exec(spec) => {
                let sandbox = self.sandbox()?;
                let use_reserve = spec.use_reserve;
                // A write waits while the volume is frozen, and this thread is the one that thaws it.
                if use_reserve {
                    spawn_blocking(|| release_reserve(state)).await?;
                }
                let exit = exec::run(spec, sandbox, &self.children, channel).await;
                if use_reserve {
                    spawn_blocking(|| take_reserve(state)).await?;
                }
                return exit.map(Reply::Exit);
            }
            Request::HasRunningProcesses => return Ok(Reply::Count(self.processes.any_running().into())),
            Request::EndProcesses => self.processes.end().await,
            Request::Flush => {
                spawn_blocking(run_folders::store).await?;
                if !self.in_container {
                    return self.on_filesystem(Filesystem::flush).await.map(Reply::Written);
                }
            }
            Request::Freeze => {
                let _seal = OptionFuture::from(self.base.get().map(|base| base.seal.hold())).await;
                if !self.in_container {
                    self.on_filesystem(Filesystem::freeze).await?;
                }
                let held = tokio::time::timeout(FREEZE_LIMIT, async {
                    channel.send(&Reply::Done).await?;
                    channel.receive::<Input>().await
                })
                .await;
                if !self.in_container {
                    self.on_filesystem(Filesystem::thaw).await?;
                }
                held.context("the freeze passed its deadline")??;
            }
            Request::StartServer(exec) => self.server.start(&exec, self.sandbox()?, &self.children)?,
            Request::EndServer => self.server.end().await,
            Request::ServerOutput => return Ok(self.server.output()),
            _ => bail!("the request does not fit this guest"),
        }
        Ok(Reply::Done)
    }

    async fn on_filesystem<T: Send + 'static>(&self, step: fn(&Filesystem) -> Result<T>) -> Result<T> {
        let filesystem = self.filesystem.get().context("the agent holds no volume")?.clone();
        spawn_blocking(move || step(&filesystem)).await?
    }
}
