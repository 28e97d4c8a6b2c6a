//! The processes that outlive their requests, and the requests about them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::processes::{Control, OutputRequest, ProcessRequest, Spawn};
use berm_protocol::agent::{Input, Prepare, Reply};
use berm_protocol::files::RefusalKind;
use berm_protocol::link::Channel;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use rustix::process::Signal;
use tokio::time::{Instant, timeout};

use super::output::Retention;
use super::process::{Launch, Process};
use super::streams::Streams;
use crate::reaper::Reaper;

/// How many processes that have ended stay in the table, so that their output can still be read.
const ENDED_LIMIT: usize = 256;
/// How long input waits for a process that does not read.
const INPUT_LIMIT: Duration = Duration::from_secs(30);
/// How long processes get to exit by themselves when the sandbox stops.
const TERMINATION_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ProcessTable(Mutex<Vec<Entry>>);

struct Entry {
    id: String,
    process: Arc<Process>,
    /// When the table first noticed that the process had ended.
    ended_at: Option<Instant>,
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
            ProcessRequest::Control { id, control } => self.control(&id, control).await.map(|()| Reply::Done),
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

    /// Returns the pid.
    fn start(&self, spawn: Spawn, sandbox: &Prepare, reaper: &Reaper) -> Result<u32> {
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
        entries.push(Entry { id: spawn.id, process, ended_at: None });
        Ok(pid)
    }

    async fn send_output(&self, request: OutputRequest, channel: &mut Channel) -> Result<Reply> {
        let gone = "The process's output is no longer in the sandbox's memory.";
        let process = self.find(&request.id).ok_or(RefusalKind::NotFound.because(gone))?;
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

    async fn control(&self, id: &str, control: Control) -> Result<()> {
        let running = self.find(id).filter(|process| process.exit().is_none());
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
            let exit = match self.find(&id) {
                Some(process) => Some(process.until_exit().await),
                None => None,
            };
            Reply::ProcessEnded { id, exit }
        };
        let mut endings: FuturesUnordered<_> = ids.into_iter().map(await_one).collect();
        endings.next().await.context("no process was named")
    }

    fn find(&self, id: &str) -> Option<Arc<Process>> {
        self.entries().iter().find(|entry| entry.id == id).map(|entry| entry.process.clone())
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes room for one more process, if the table is at its limit of ended ones.
fn drop_longest_ended(entries: &mut Vec<Entry>) {
    let mut ended = Vec::new();
    for (index, entry) in entries.iter_mut().enumerate().filter(|(_, entry)| entry.process.exit().is_some()) {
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
