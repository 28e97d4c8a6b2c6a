//! Answers each request of the worker.

mod diffing;
mod resuming;

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::processes::ProcessRequest;
use berm_protocol::agent::{FREEZE_LIMIT, Input, Prepare, Reply, Request, STATE_DIR};
use berm_protocol::files::Edit;
use berm_protocol::globs::Globs;
use berm_protocol::link::{Channel, relay};
use berm_sandbox_os::interceptor::{Interceptor, Sockets};
use berm_sandbox_os::volume::{Filesystem, release_reserve, take_reserve};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;

use crate::app_server::AppServer;
use crate::blocking_channel::BlockingChannel;
use crate::diff::DiffBase;
use crate::exec::{self, ParkedCommand};
use crate::files::{self, Choice, Workdir};
use crate::filesystem::{self, Watchers};
use crate::freezer::Freezer;
use crate::processes::ProcessTable;
use crate::reaper::Reaper;
use crate::{
    app_data, app_image, builds, docker, microvm, network, ports, run_folders, secret_holders, terminal,
    usage, warm_up,
};

pub struct Agent {
    in_container: bool,
    reaper: Reaper,
    freezer: Freezer,
    processes: ProcessTable,
    watchers: Watchers,
    sandbox: OnceLock<Prepare>,
    /// The owner in `sandbox`, until the guest is resumed by a fork.
    owner: watch::Sender<String>,
    parked_command: ParkedCommand,
    is_frozen_until_resume: AtomicBool,
    /// Only in a MicroVM. The worker runs a container's interceptor.
    interceptor: Option<Interceptor>,
    /// Only in a MicroVM. The worker manages a container's volume.
    filesystem: OnceLock<Arc<Filesystem>>,
    diff_base: OnceLock<DiffBase>,
    server: AppServer,
    /// Notified when the worker sends [`Request::Detach`].
    pub detaching: Notify,
}

impl Agent {
    /// `sockets` is `None` in a container.
    pub fn new(sockets: Option<Sockets>) -> Result<Self> {
        Ok(Self {
            in_container: sockets.is_none(),
            freezer: if sockets.is_none() { Freezer::OF_CONTAINER } else { Freezer::OF_MICROVM },
            processes: ProcessTable::default(),
            watchers: Watchers::default(),
            interceptor: sockets.map(Interceptor::new).transpose()?,
            server: AppServer::default(),
            reaper: Reaper::start()?,
            sandbox: OnceLock::new(),
            owner: watch::Sender::default(),
            parked_command: ParkedCommand::default(),
            is_frozen_until_resume: false.into(),
            filesystem: OnceLock::new(),
            detaching: Notify::new(),
            diff_base: OnceLock::new(),
        })
    }

    /// Reads one request from `channel` and answers it.
    pub async fn answer(self: Arc<Self>, mut channel: Channel) {
        let request = channel.receive().await;
        let write_guard = match (&request, self.diff_base.get()) {
            (Ok(request), Some(diff_base)) if may_write(request) => {
                Some(diff_base.clean_marker.begin_write().await)
            }
            _ => None,
        };
        match request {
            Ok(Request::Query(query)) => BlockingChannel::answer(channel, move |channel| {
                self.open_base_folder(query.is_absolute())?.query(query, channel)
            }),
            Ok(Request::Edit(edit)) => BlockingChannel::answer(channel, move |channel| {
                let _write_guard = write_guard;
                if let Edit::Seed = edit {
                    app_image::require_programs()?;
                }
                self.open_base_folder(edit.is_absolute())?.edit(edit, channel)
            }),
            Ok(Request::Inspect { user, inspection }) => BlockingChannel::answer(channel, move |channel| {
                filesystem::inspect(&user, inspection, &self.watchers, channel)
            }),
            Ok(Request::ChangePaths { user, change, is_retry }) => {
                BlockingChannel::answer(channel, move |channel| {
                    let _write_guard = write_guard;
                    filesystem::change(&user, change, is_retry, channel)
                })
            }
            Ok(Request::Build(request)) => {
                BlockingChannel::answer(channel, move |channel| builds::answer(request, channel))
            }
            Ok(Request::MeasureUsage) => {
                BlockingChannel::answer(channel, |_| usage::measure().map(Reply::Usage))
            }
            Ok(Request::Diff(filter)) => {
                BlockingChannel::answer(channel, move |channel| self.diff(&filter, channel))
            }
            Ok(Request::UpdateDiffBase) => BlockingChannel::answer(channel, move |channel| {
                self.advance_diff_base(None, channel).map(|_| Reply::Done)
            }),
            Ok(Request::Compare(step)) => {
                BlockingChannel::answer(channel, move |channel| self.compare(step, channel))
            }
            Ok(Request::Collect { globs, excluded }) => BlockingChannel::answer(channel, move |channel| {
                let choice =
                    Choice { wanted: Globs::from_top(&globs)?, excluded: Globs::at_any_depth(&excluded)? };
                Workdir::open(self.sandbox()?)?.collect(&choice, channel).map(Reply::Count)
            }),
            Ok(Request::AppData(step)) => BlockingChannel::answer(channel, move |_| {
                app_data::perform(step, self.sandbox()?.user.id).map(Reply::Count)
            }),
            Ok(Request::WarmUp(sandbox)) if !self.in_container && self.sandbox.get().is_none() => {
                BlockingChannel::answer(channel, move |channel| warm_up::perform(&sandbox, channel))
            }
            Ok(Request::NextNetworkRequest) if let Some(interceptor) = &self.interceptor => {
                network::relay_next_request(interceptor, channel).await.ok();
            }
            Ok(Request::Connect(port)) => {
                self.connect(port, channel).await.ok();
            }
            Ok(Request::Terminal(exec, size)) if let Ok(sandbox) = self.sandbox() => {
                terminal::run(exec, size, sandbox, &self.reaper, channel).await.ok();
            }
            Ok(request) => {
                let reply = self.perform(request, &mut channel).await.unwrap_or_else(Reply::from);
                drop(write_guard);
                channel.send(&reply).await.ok();
            }
            Err(_) => {}
        }
    }

    fn sandbox(&self) -> Result<&Prepare> {
        self.sandbox.get().context("the sandbox is not prepared")
    }

    fn open_base_folder(&self, is_absolute: bool) -> Result<Workdir> {
        if is_absolute { Workdir::open_root() } else { Workdir::open(self.sandbox()?) }
    }

    async fn connect(&self, port: u16, mut channel: Channel) -> Result<()> {
        let Ok(mut socket) = ports::connect(port).await else {
            let running = self.server.may_yet_listen();
            return channel.send(&Reply::Server { running, output: Default::default() }).await;
        };
        self.server.note_connection();
        channel.send(&Reply::Ready).await?;
        Ok(relay(&mut channel, &mut socket).await?)
    }

    /// Handles the requests that end with a single final reply, and returns that reply.
    async fn perform(&self, request: Request, channel: &mut Channel) -> Result<Reply> {
        let state = Path::new(STATE_DIR);
        match request {
            Request::Prepare(sandbox) => {
                let sandbox = Prepare { is_container: self.in_container, ..sandbox };
                ensure!(self.sandbox.get().is_none(), "the sandbox is already prepared");
                if !self.in_container {
                    self.filesystem.set(Arc::new(microvm::enter(&sandbox)?)).ok();
                }
                files::clear_staging();
                files::ensure_workdir(&sandbox).context("create the working folder")?;
                if sandbox.user.id != 0 {
                    // A sandbox whose volume is full must still start.
                    app_image::add_user(&sandbox).ok();
                }
                self.erase_inherited_sessions(sandbox.owner.clone()).await?;
                self.owner.send_replace(sandbox.owner.clone());
                network::prepare(&sandbox);
                if let Some(interceptor) = &self.interceptor {
                    interceptor.set_hostname(&sandbox.hostname);
                }
                run_folders::restore().context("fill /run")?;
                if self.in_container {
                    // The image may have been made where Docker could run.
                    docker::take_failed_start();
                }
                take_reserve(state);
                if sandbox.is_diffed {
                    self.diff_base.set(DiffBase::open(state, sandbox.is_checkpoint)).ok();
                }
                self.sandbox.set(sandbox).ok();
            }
            Request::Refresh { now, entropy } if !self.in_container => microvm::refresh(now, entropy)?,
            Request::Refresh { .. } => {}
            Request::Detach => self.detaching.notify_one(),
            Request::SetProcessesFrozen(true) => self.freezer.freeze(self.sandbox()?.task_limits).await?,
            Request::SetProcessesFrozen(false) => self.freezer.thaw()?,
            Request::Exec(spec) => {
                let sandbox = self.sandbox()?;
                let use_reserve = spec.use_reserve;
                // Not on this thread: a write blocks while the volume is frozen, and this thread must stay
                // free to thaw the volume.
                if use_reserve {
                    spawn_blocking(|| release_reserve(state)).await?;
                }
                let running = async {
                    let command = exec::start(spec, sandbox, &self.reaper, channel).await?;
                    command.follow(channel, &self.parked_command).await
                };
                let last_reply = running.await;
                if use_reserve {
                    spawn_blocking(|| take_reserve(state)).await?;
                }
                return last_reply;
            }
            Request::ContinueExec => {
                let command =
                    self.parked_command.take().context("the command is no longer in the sandbox")?;
                return command.follow(channel, &self.parked_command).await;
            }
            Request::HasSecretHolders => return Ok(Reply::Count(secret_holders::any_left().into())),
            Request::FreezeUntilResume => self.freeze_until_resume().await?,
            Request::Resume(resume) if !self.in_container => self.resume(resume).await?,
            Request::Process(request) => {
                return self.processes.answer(request, self.sandbox()?, &self.reaper, channel).await;
            }
            Request::HasRunningProcesses => return Ok(Reply::Count(self.freezer.any_running().into())),
            Request::EndProcesses => {
                tokio::join!(self.processes.terminate_all(), self.server.end());
                self.freezer.end().await;
            }
            Request::Flush => {
                spawn_blocking(run_folders::store).await?;
                if !self.in_container {
                    return self.on_filesystem(Filesystem::flush).await.map(Reply::VolumeChanges);
                }
            }
            Request::Freeze => {
                let _writes_blocked = self.block_writes().await;
                if !self.in_container {
                    self.on_filesystem(Filesystem::freeze).await?;
                }
                let thaw_request = tokio::time::timeout(FREEZE_LIMIT, async {
                    channel.send(&Reply::Done).await?;
                    channel.receive::<Input>().await
                })
                .await;
                if !self.in_container {
                    self.on_filesystem(Filesystem::thaw).await?;
                }
                thaw_request.context("the freeze passed its deadline")??;
            }
            Request::StartServer(exec) => {
                let sandbox = self.sandbox()?;
                let user = sandbox.user.id;
                // A server must still start when the volume is full.
                spawn_blocking(move || app_data::create(user)).await?.ok();
                self.server.start(&exec, sandbox, &self.reaper)?
            }
            Request::EndServer => self.server.end().await,
            Request::ServerOutput => return Ok(self.server.output().await),
            _ => bail!("the request does not fit this guest"),
        }
        Ok(Reply::Done)
    }

    /// Holds back the requests that may write, until the result is dropped.
    async fn block_writes(&self) -> Option<impl Send> {
        Some(self.diff_base.get()?.clean_marker.block_writes().await)
    }

    /// Runs `step` on a blocking thread.
    async fn on_filesystem<T: Send + 'static>(&self, step: fn(&Filesystem) -> Result<T>) -> Result<T> {
        let filesystem = self.filesystem.get().context("the agent holds no volume")?.clone();
        spawn_blocking(move || step(&filesystem)).await?
    }
}

/// Whether the request changes files, or starts a process that can.
fn may_write(request: &Request) -> bool {
    matches!(
        request,
        Request::Edit(_)
            | Request::ChangePaths { .. }
            | Request::Exec(_)
            | Request::ContinueExec
            | Request::Terminal(..)
            | Request::StartServer(_)
            | Request::Process(ProcessRequest::Start(_))
    )
}
