//! Sends both output streams of a process, and then its end, to a client that is attached to it.

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_protocol::agent::{Input, Reply};
use berm_protocol::link::Channel;
use tokio::time::sleep;

use super::output::BothStreams;
use super::process::Process;

/// How long a new process's output is reserved for the client that started the process.
const RESERVATION_LIMIT: Duration = Duration::from_secs(30);

/// How long after the exit a background process may still add output. A `tee` needs a moment for its last
/// lines, and a server that was started with `&` would hold the streams for ever.
const LAST_OUTPUT_WAIT: Duration = Duration::from_millis(500);

/// Readers at the start of a process's output. They keep the output from being dropped before the client has
/// attached.
pub struct ReservedOutput(Mutex<Option<BothStreams>>);

impl ReservedOutput {
    pub fn of(process: &Process) -> Arc<Self> {
        let reserved = Arc::new(Self(Mutex::new(Some(process.output_from_start()))));
        let unclaimed = Arc::downgrade(&reserved);
        tokio::spawn(async move {
            sleep(RESERVATION_LIMIT).await;
            if let Some(reserved) = unclaimed.upgrade() {
                reserved.take();
            }
        });
        reserved
    }

    pub fn take(&self) -> Option<BothStreams> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// Returns when the process has ended, or the worker has hung up.
pub async fn send_until_end(process: &Process, mut output: BothStreams, channel: &mut Channel) -> Result<()> {
    channel.send(&Reply::Attached { pid: process.pid, has_terminal: process.has_terminal() }).await?;
    let mut shortly_after_exit = pin!(async {
        process.until_exit().await;
        sleep(LAST_OUTPUT_WAIT).await;
    });
    loop {
        let piece = tokio::select! {
            piece = output.next_until_closed() => piece,
            () = &mut shortly_after_exit => None,
            // The worker sends nothing, so whatever arrives means that it has hung up.
            _ = channel.receive::<Input>() => return Ok(()),
        };
        let Some(piece) = piece else { break };
        channel.send(&Reply::from(piece)).await?;
    }
    let ending = tokio::select! {
        ending = process.until_ended() => ending,
        _ = channel.receive::<Input>() => return Ok(()),
    };
    // A slow client has yet to get some of what was printed before the exit.
    while let Some(piece) = output.next().await {
        channel.send(&Reply::from(piece)).await?;
    }
    channel.send(&Reply::Ended(ending)).await
}
