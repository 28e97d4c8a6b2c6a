//! A command: a process that lasts as long as the request that started it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, chown, fchown};

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Exit, Input, Prepare, Reply};
use berm_protocol::link::{Channel, MAX_PAYLOAD_BYTES};

use crate::processes::{BothStreams, Launch, Process, Retention, Streams};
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
            fs::create_dir_all(&folder)?;
            chown(&folder, Some(user.uid), Some(user.gid))
        });
        creating.await?.context("create the process's folder")?;
    }
    if let Some((path, content)) = &exec.file {
        write_private_file(path, content, &Identity::for_process(&exec, sandbox)?)
            .context("write the process's file")?;
    }

    let retention = Retention::Unread(MAX_PAYLOAD_BYTES);
    let streams = if exec.has_separate_streams { Streams::Separate } else { Streams::Merged };
    let launch = Launch { exec: &exec, streams, retention, secrets: &[] };
    let process = Process::start(launch, sandbox, reaper)?;
    let output = process.output_from_start();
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

/// The file is always a new one, because the last one's owner may still have that one open.
fn write_private_file(path: &str, content: &str, owner: &Identity) -> io::Result<()> {
    fs::remove_file(path).ok();
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    fchown(&file, Some(owner.uid), Some(owner.gid))?;
    file.write_all(content.as_bytes())
}

/// Sends up to `bytes_left` of the output, and reads the rest without sending it. Kills the process if the
/// worker sends anything, or closes the channel.
async fn forward_output(
    process: &Process,
    mut output: BothStreams,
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
                piece.bytes.truncate(bytes_left);
                bytes_left -= piece.bytes.len();
                if !piece.bytes.is_empty() {
                    channel.send(&Reply::from(piece)).await?;
                }
            }
        }
    }
}
