//! A shell on a pseudo-terminal, which lasts as long as its connection.

use std::time::Duration;

use anyhow::{Result, anyhow};
use berm_protocol::agent::processes::Stream;
use berm_protocol::agent::{Exec, Input, Prepare, Reply, TerminalSize};
use berm_protocol::link::{Channel, TERMINAL_LIMIT};
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::processes::{Launch, OutputReader, Process, Retention, Streams};
use crate::reaper::Reaper;

static TERMINAL_PERMITS: Semaphore = Semaphore::const_new(TERMINAL_LIMIT);
/// Output beyond this waits in the program, where Ctrl-C ends it at once.
const UNSENT_OUTPUT_BYTES: usize = 16 << 10;

/// The terminal hangs up if a program leaves this much input unread for [`BACKLOG_LIMIT`], because a hang-up
/// from the client would be stuck behind that input.
const BACKLOG_BYTES: usize = 1 << 20;
const BACKLOG_LIMIT: Duration = Duration::from_secs(30);

/// Closing the channel hangs up, as closing a terminal's window does.
pub async fn run(
    exec: Exec,
    size: TerminalSize,
    sandbox: &Prepare,
    reaper: &Reaper,
    mut channel: Channel,
) -> Result<()> {
    let permit = TERMINAL_PERMITS.try_acquire();
    let retention = Retention::Unread(UNSENT_OUTPUT_BYTES);
    let launch = Launch { exec: &exec, streams: Streams::Terminal(size), retention, secrets: &[] };
    let started = match &permit {
        Ok(_) => Process::start(launch, sandbox, reaper),
        Err(_) => Err(anyhow!("too many terminals are open")),
    };
    match started {
        Ok(process) => {
            let output = process.output(Stream::Stdout, 0);
            channel.send(&Reply::Ready).await?;
            relay(&process, output, Channel::new(channel)).await
        }
        Err(error) => channel.send(&Reply::from(error)).await,
    }
}

/// Copies input and output between the channel and the process until the client hangs up.
async fn relay(process: &Process, mut output: OutputReader, channel: Channel) -> Result<()> {
    let (mut replies, mut inputs) = channel.halves();
    let (mut backlog_writer, mut backlog_reader) = tokio::io::duplex(BACKLOG_BYTES);
    let (allowance, mut allowed_bytes) = watch::channel(u64::MAX);
    let write_input = async {
        let mut piece = Vec::with_capacity(4096);
        while backlog_reader.read_buf(&mut piece).await? > 0 {
            // Once the terminal takes no more input, the rest is discarded.
            process.write(&mut piece.as_slice()).await.ok();
            piece.clear();
        }
        Ok(())
    };
    let receive_input = async {
        while let Some(input) = inputs.next().await {
            match input? {
                Input::Data(bytes) => {
                    // While this input waits for room, no new allowance can arrive, so the output needs none.
                    let limit = allowance.send_replace(u64::MAX);
                    timeout(BACKLOG_LIMIT, backlog_writer.write_all(&bytes)).await??;
                    allowance.send_replace(limit);
                }
                Input::AllowOutput(total_bytes) => _ = allowance.send_replace(total_bytes),
                Input::Resize(size) => process.resize(size)?,
                _ => break,
            }
        }
        Ok(())
    };
    let send_output = async {
        let mut sent_bytes = 0;
        while let Some(piece) = output.next().await {
            allowed_bytes.wait_for(|allowed| sent_bytes < *allowed).await?;
            sent_bytes += piece.len() as u64;
            replies.send(Reply::Output(piece.into())).await?;
        }
        replies.send(Reply::Exit(process.until_exit().await)).await?;
        replies.close().await?;
        // The client hangs up once it has read everything.
        std::future::pending().await
    };
    tokio::select! {
        result = receive_input => result,
        result = send_output => result,
        result = write_input => result,
    }
}
