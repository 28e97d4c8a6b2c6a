//! An App's server process. There is at most one, and it outlives the request that started it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_protocol::agent::processes::Stream;
use berm_protocol::agent::{Exec, Exit, Prepare, Reply};
use berm_protocol::link::MESSAGE_LIMIT;
use rustix::process::Signal;
use tokio::time::timeout;

use crate::processes::{Launch, OutputReader, Process, Retention, Streams, TERMINATION_GRACE};
use crate::reaper::Reaper;

/// How much of the server's output is buffered, and sent in one reply.
const OUTPUT_BYTES: usize = MESSAGE_LIMIT / 2;
/// How long to wait for the last output of a server that has ended.
const LAST_OUTPUT_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct AppServer(Mutex<Option<Arc<Server>>>);

struct Server {
    process: Process,
    output: tokio::sync::Mutex<OutputReader>,
    /// Whether a connection to the server has ever succeeded.
    has_listened: AtomicBool,
}

impl AppServer {
    fn current(&self) -> Option<Arc<Server>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn start(&self, exec: &Exec, sandbox: &Prepare, reaper: &Reaper) -> Result<()> {
        let retention = Retention::Unread(OUTPUT_BYTES);
        let launch = Launch { exec, streams: Streams::Merged, retention, secrets: &[] };
        let process = Process::start(launch, sandbox, reaper)?;
        let output = process.output(Stream::Stdout, 0).into();
        let server = Server { process, output, has_listened: false.into() };
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(server.into());
        Ok(())
    }

    /// Gives the server a few seconds to save its data and exit, and then kills it.
    pub async fn end(&self) {
        if let Some(server) = self.current() {
            if server.process.exit().is_none() {
                server.process.signal(Signal::TERM).await;
                timeout(TERMINATION_GRACE, server.process.cgroup.until_empty()).await.ok();
            }
            server.process.cgroup.kill().await;
        }
    }

    /// Takes what the server has printed since the last call.
    pub async fn output(&self) -> Reply {
        let Some(server) = self.current() else {
            return Reply::Server { running: false, output: Default::default() };
        };
        let mut output = server.output.lock().await;
        let running = server.process.cgroup.is_populated();
        if !running {
            timeout(LAST_OUTPUT_LIMIT, output.until_closed_or_full()).await.ok();
        }
        Reply::Server { running, output: output.take(OUTPUT_BYTES).into() }
    }

    pub fn note_connection(&self) {
        if let Some(server) = self.current() {
            server.has_listened.store(true, Relaxed);
        }
    }

    /// Whether the server may still open its port. Once the shell has exited, its background processes count
    /// only if the exit code was 0 and nothing has listened yet.
    pub fn may_yet_listen(&self) -> bool {
        let Some(server) = self.current() else { return false };
        let is_starting = match server.process.exit() {
            None => true,
            Some(Exit::Code(0, _)) => !server.has_listened.load(Relaxed),
            Some(_) => false,
        };
        is_starting && server.process.cgroup.is_populated()
    }
}
