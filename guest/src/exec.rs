//! A command: a process that lasts as long as the request that started it.

use std::os::unix::fs::chown;

use anyhow::{Context, Result};
use berm_protocol::agent::processes::Stream;
use berm_protocol::agent::{Exec, Exit, Input, Prepare, Reply};
use berm_protocol::link::{Channel, MAX_PAYLOAD_BYTES};

use crate::processes::{Launch, OutputReader, Process, Retention, Streams};
use crate::reaper::Reaper;
use crate::users::Identity;

pub async fn run(mut exec: Exec, sandbox: &Prepare, reaper: &Reaper, channel: &mut Channel) -> Result<Exit> {
    let mut input = Vec::new();
    while exec.takes_input
        && let Input::Data(piece) = channel.receive().await?
    {
        input.extend(piece);
    }
    exec.takes_input = !input.is_empty();
    if let Some(folder) = exec.folder.clone() {
        let user = Identity::for_process(&exec, sandbox)?;
        // Not on this thread: a write blocks while the volume is frozen.
        let creating = tokio::task::spawn_blocking(move || {
            std::fs::create_dir_all(&folder)?;
            chown(&folder, Some(user.uid), Some(user.gid))
        });
        creating.await?.context("create the Session's folder")?;
    }
    if let Some((path, content)) = &exec.file {
        std::fs::write(path, content).context("write the MCP file")?;
    }

    let retention = Retention::Unread(MAX_PAYLOAD_BYTES);
    let launch = Launch { exec: &exec, streams: Streams::Merged, retention, secrets: &[] };
    let process = Process::start(launch, sandbox, reaper)?;
    let output = process.output(Stream::Stdout, 0);
    let send_input = async {
        process.write(&mut input.as_slice()).await.ok();
        process.close_input().await;
        std::future::pending().await
    };
    let forwarded = tokio::select! {
        biased;
        never = send_input => never,
        forwarded = forward_output(&process, output, exec.output_limit, channel) => forwarded,
    };
    if forwarded.is_err() {
        process.cancel();
    }
    let exit = process.until_exit().await;
    forwarded.map(|()| exit)
}

/// Sends up to `bytes_left` of the output, and reads the rest without sending it. Kills the process if the
/// worker sends anything, or closes the channel.
async fn forward_output(
    process: &Process,
    mut output: OutputReader,
    mut bytes_left: usize,
    channel: &mut Channel,
) -> Result<()> {
    let mut is_cancelled = false;
    loop {
        tokio::select! {
            biased;
            _ = channel.receive::<Input>(), if !is_cancelled => {
                is_cancelled = true;
                process.cancel();
            }
            piece = output.next() => {
                let Some(mut piece) = piece else { return Ok(()) };
                piece.truncate(bytes_left);
                bytes_left -= piece.len();
                if !piece.is_empty() {
                    channel.send(&Reply::Output(piece.into())).await?;
                }
            }
        }
    }
}
