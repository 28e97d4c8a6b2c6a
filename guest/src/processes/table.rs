//! The processes that outlive their requests, and the requests about them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::processes::{
    Attach, Control, OutputRequest, ProcessRequest, Program, Selector, Spawn,
};
use berm_protocol::agent::{Exec, Input, Prepare, Reply};
use berm_protocol::files::RefusalKind;
use berm_protocol::link::Channel;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use rustix::process::Signal;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::attachment::{self, ReservedOutput};
use super::output::{BothStreams, Retention};
use super::process::{Launch, Process};
use super::streams::Streams;
use crate::reaper::Reaper;
use crate::users::Identity;

/// How many processes that have ended stay in the table, so that their output can still be read.
const ENDED_LIMIT: usize = 256;
/// How long input waits for a process that does not read.
const INPUT_LIMIT: Duration = Duration::from_secs(30);
/// How long processes get to exit by themselves when the sandbox stops.
pub const TERMINATION_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ProcessTable {
    /// Oldest first.
    entries: Mutex<Vec<Entry>>,
    process_started: Notify,
}

struct Entry {
    id: String,
    process: Arc<Process>,
    /// When the table first noticed that the process had ended.
    ended_at: Option<Instant>,
    program: Option<Program>,
    reserved_output: Option<Arc<ReservedOutput>>,
}

impl Entry {
    fn matches(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Id(id) => self.id == *id,
            Selector::Pid(pid) => self.process.pid == *pid,
            Selector::Tag(tag) => {
                self.program.as_ref().is_some_and(|program| program.tag.as_ref() == Some(tag))
            }
        }
    }
}

impl ProcessTable {
    /// Returns the request's last reply.
    pub async fn answer(
        &self,
        request: ProcessRequest,
        sandbox: &Prepare,
        reaper: &Reaper,
        channel: &mut Channel,
    ) -> Result<Reply> {
        match request {
            ProcessRequest::Start(spawn) => Ok(Reply::Count(self.start(*spawn, sandbox, reaper)?.into())),
            ProcessRequest::Output(request) => self.send_output(request, channel).await,
            ProcessRequest::Control { process, control } => {
                self.control(&process, control).await.map(|()| Reply::Done)
            }
            ProcessRequest::Attach(attach) => self.attach(attach, channel).await.map(|()| Reply::Done),
            ProcessRequest::ListPrograms => self.send_programs(channel).await.map(|()| Reply::Done),
            ProcessRequest::AwaitExit(ids) => tokio::select! {
                ended = self.await_exit(ids) => ended,
                _ = channel.receive::<Input>() => Ok(Reply::Done),
            },
        }
    }

    /// Asks the running processes to exit, and waits a few seconds for them.
    pub async fn terminate_all(&self) {
        let mut running: Vec<_> = self.entries().iter().map(|entry| entry.process.clone()).collect();
        running.retain(|process| process.exit().is_none());
        let terminations = running.iter().map(async |process| {
            process.signal(Signal::TERM).await;
            process.cgroup.until_empty().await
        });
        timeout(TERMINATION_GRACE, join_all(terminations)).await.ok();
    }

    /// Gives the processes with these pids their new ids, and forgets the others, with their output.
    pub fn hand_over(&self, ids_by_pid: Vec<(u32, String)>) {
        let mut ids_by_pid: HashMap<_, _> = ids_by_pid.into_iter().collect();
        let mut entries = self.entries();
        // From the newest on, because a process that ended long ago may have had the same pid.
        entries.reverse();
        entries.retain_mut(|entry| {
            let Some(id) = ids_by_pid.remove(&entry.process.pid) else { return false };
            entry.id = id;
            true
        });
        entries.reverse();
    }

    /// Returns the pid.
    fn start(&self, mut spawn: Spawn, sandbox: &Prepare, reaper: &Reaper) -> Result<u32> {
        if let Some(program) = &spawn.program {
            apply_program(program, &mut spawn.exec)?;
        }
        let launch = Launch {
            exec: &spawn.exec,
            streams: spawn.terminal.map_or(Streams::Separate, Streams::Terminal),
            retention: Retention::History,
            secrets: &spawn.secrets,
        };
        let process = Arc::new(Process::start(launch, sandbox, reaper)?);
        let pid = process.pid;

        let mut entries = self.entries();
        drop_longest_ended(&mut entries);
        // A service keeps its id when it is started again.
        entries.retain(|entry| entry.id != spawn.id);
        let reserved_output = spawn.program.as_ref().map(|_| ReservedOutput::of(&process));
        entries.push(Entry {
            id: spawn.id,
            process,
            ended_at: None,
            program: spawn.program,
            reserved_output,
        });
        self.process_started.notify_waiters();
        Ok(pid)
    }

    async fn attach(&self, attach: Attach, channel: &mut Channel) -> Result<()> {
        let (process, output) = match attach {
            Attach::FromStart(id) => tokio::select! {
                claimed = self.claim_output_once_started(&id) => claimed?,
                _ = channel.receive::<Input>() => return Ok(()),
            },
            Attach::FromNow(selector) => {
                let process =
                    self.find(&selector).ok_or(RefusalKind::NotFound.because("No such process."))?;
                let output = process.output_from_now();
                (process, output)
            }
        };
        attachment::send_until_end(&process, output, channel).await
    }

    async fn claim_output_once_started(&self, id: &str) -> Result<(Arc<Process>, BothStreams)> {
        loop {
            let next_start = self.process_started.notified();
            if let Some(entry) = self.entries().iter().find(|entry| entry.id == id) {
                let output = entry.reserved_output.as_ref().and_then(|reserved| reserved.take());
                return Ok((entry.process.clone(), output.context("the process's first output is gone")?));
            }
            next_start.await;
        }
    }

    async fn send_programs(&self, channel: &mut Channel) -> Result<()> {
        let describe = |entry: &Entry| {
            let program = entry.program.clone().filter(|_| entry.process.exit().is_none())?;
            Some(Reply::Program { pid: entry.process.pid, program })
        };
        let running: Vec<_> = self.entries().iter().filter_map(describe).collect();
        for reply in running {
            channel.send(&reply).await?;
        }
        Ok(())
    }

    async fn send_output(&self, request: OutputRequest, channel: &mut Channel) -> Result<Reply> {
        let gone = "The process's output is no longer in the sandbox's memory.";
        let process = self.find(&Selector::Id(request.id)).ok_or(RefusalKind::NotFound.because(gone))?;
        let mut output = process.output(request.stream, request.offset);
        channel.send(&Reply::Count(output.offset())).await?;
        loop {
            let piece = if request.follow {
                tokio::select! {
                    piece = output.next() => piece,
                    // The worker sends nothing, so whatever arrives means that it has hung up.
                    _ = channel.receive::<Input>() => None,
                }
            } else {
                output.next_without_waiting()
            };
            let Some(piece) = piece else { return Ok(Reply::Done) };
            channel.send(&Reply::Output(piece.into())).await?;
        }
    }

    async fn control(&self, selector: &Selector, control: Control) -> Result<()> {
        let running = self.find(selector).filter(|process| process.exit().is_none());
        let process = running.ok_or(RefusalKind::ProcessEnded.because("The process has ended."))?;
        match control {
            Control::Input(bytes) => write_input(&process, &bytes).await?,
            Control::CloseInput => {
                let closed = timeout(INPUT_LIMIT, process.close_input()).await;
                ensure!(closed.is_ok(), RefusalKind::InputRefused.because("The process is not reading."));
            }
            Control::Resize(size) => process.resize(size)?,
            Control::Signal(number) => {
                process.signal(Signal::from_named_raw(number).context("there is no such signal")?).await
            }
        }
        Ok(())
    }

    async fn await_exit(&self, ids: Vec<String>) -> Result<Reply> {
        let await_one = async |id: String| {
            let exit = match self.find(&Selector::Id(id.clone())) {
                Some(process) => Some(process.until_exit().await),
                None => None,
            };
            Reply::ProcessEnded { id, exit }
        };
        let mut endings: FuturesUnordered<_> = ids.into_iter().map(await_one).collect();
        endings.next().await.context("no process was named")
    }

    fn find(&self, selector: &Selector) -> Option<Arc<Process>> {
        self.entries().iter().rfind(|entry| entry.matches(selector)).map(|entry| entry.process.clone())
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes `exec` run the program, in the folder that the program names for its user.
fn apply_program(program: &Program, exec: &mut Exec) -> Result<()> {
    let user = Identity::require(exec.user.as_deref().unwrap_or("root"))?;
    let cwd = user.absolute_path(program.cwd.as_deref().unwrap_or_default());
    exec.cwd = cwd.to_string_lossy().into();
    ensure!(
        cwd.is_dir(),
        RefusalKind::InvalidPath.because(format!("The cwd '{}' does not exist.", exec.cwd))
    );
    exec.argv = program.argv.clone();
    exec.env.extend(program.env.iter().cloned());
    Ok(())
}

/// Makes room for one more process, if the table is at its limit of ended ones.
fn drop_longest_ended(entries: &mut Vec<Entry>) {
    let mut ended = Vec::new();
    for (index, entry) in entries.iter_mut().enumerate().filter(|(_, entry)| entry.process.exit().is_some()) {
        // Only running programs are listed, and their arguments can be large.
        if let Some(program) = &mut entry.program {
            program.argv = Vec::new();
            program.env = Vec::new();
        }
        ended.push((*entry.ended_at.get_or_insert_with(Instant::now), index));
    }
    if ended.len() >= ENDED_LIMIT
        && let Some((_, index)) = ended.into_iter().min()
    {
        entries.remove(index);
    }
}

async fn write_input(process: &Process, bytes: &[u8]) -> Result<()> {
    let mut unwritten = bytes;
    let fault = match timeout(INPUT_LIMIT, process.write(&mut unwritten)).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(_)) => {
            "The process's input is closed. A process takes input only if it has `stdin` or `pty`.".into()
        }
        Err(_) => format!(
            "The process has not read its input for {} s. Only a part of the input was delivered.",
            INPUT_LIMIT.as_secs()
        ),
    };
    bail!(RefusalKind::InputRefused.because(fault))
}
