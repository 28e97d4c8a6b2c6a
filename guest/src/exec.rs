//! A command: a process that lasts as long as the request that started it, unless the worker parks it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, chown, fchown};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Input, Prepare, Reply};
use berm_protocol::link::{Channel, MAX_PAYLOAD_BYTES};
use tokio_util::task::AbortOnDropHandle;

use crate::processes::{BothStreams, Launch, Process, Retention, Streams};
use crate::reaper::Reaper;
use crate::secret_holders;
use crate::users::Identity;

pub struct Command {
    process: Arc<Process>,
    output: BothStreams,
    /// How much more of the output is sent.
    bytes_left: usize,
    _input_sender: Option<AbortOnDropHandle<()>>,
}

/// The command that waits for the guest's next worker, if there is one.
#[derive(Default)]
pub struct ParkedCommand(Mutex<Option<Command>>);

enum Forwarded {
    UntilExit,
    UntilParked,
}

pub async fn start(
    mut exec: Exec,
    sandbox: &Prepare,
    reaper: &Reaper,
    channel: &mut Channel,
) -> Result<Command> {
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
        secret_holders::note_file(path, exec.has_secrets);
    }

    let retention = Retention::Unread(MAX_PAYLOAD_BYTES);
    let streams = if exec.has_separate_streams { Streams::Separate } else { Streams::Merged };
    let launch = Launch { exec: &exec, streams, retention, secrets: &[] };
    let process = Arc::new(Process::start(launch, sandbox, reaper)?);
    let output = process.output_from_start();
    let input_sender = (!input.is_empty()).then(|| {
        let process = process.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            process.write(&mut input.as_slice()).await.ok();
            process.close_input().await;
        }))
    });
    Ok(Command { process, output, bytes_left: exec.output_limit, _input_sender: input_sender })
}

/// The file is always a new one, because the last one's owner may still have that one open.
fn write_private_file(path: &str, content: &str, owner: &Identity) -> io::Result<()> {
    fs::remove_file(path).ok();
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    fchown(&file, Some(owner.uid), Some(owner.gid))?;
    file.write_all(content.as_bytes())
}

impl Command {
    /// Sends the output until the process has ended or the worker parks the command. Returns the last reply.
    pub async fn follow(mut self, channel: &mut Channel, parked: &ParkedCommand) -> Result<Reply> {
        match self.forward_output(channel).await {
            Ok(Forwarded::UntilExit) => Ok(Reply::Exit(self.process.until_exit().await)),
            Ok(Forwarded::UntilParked) => {
                parked.lock().replace(self);
                Ok(Reply::Parked)
            }
            Err(error) => {
                self.kill().await;
                Err(error)
            }
        }
    }

    pub async fn kill(self) {
        self.process.cancel();
        // Without a reader, no output can hold the process's exit back.
        drop(self.output);
        self.process.until_exit().await;
    }

    /// Output past the limit is read, and not sent. Kills the process if the worker closes the channel, or sends
    /// anything but [`Input::Park`].
    async fn forward_output(&mut self, channel: &mut Channel) -> Result<Forwarded> {
        let mut is_cancelled = false;
        loop {
            tokio::select! {
                biased;
                input = channel.receive::<Input>(), if !is_cancelled => {
                    if let Ok(Input::Park) = input {
                        return Ok(Forwarded::UntilParked);
                    }
                    is_cancelled = true;
                    self.process.cancel();
                }
                piece = self.output.next() => {
                    let Some(mut piece) = piece else { return Ok(Forwarded::UntilExit) };
                    piece.bytes.truncate(self.bytes_left);
                    self.bytes_left -= piece.bytes.len();
                    if !piece.bytes.is_empty() {
                        channel.send(&Reply::from(piece)).await?;
                    }
                }
            }
        }
    }
}

impl ParkedCommand {
    pub fn take(&self) -> Option<Command> {
        self.lock().take()
    }

    fn lock(&self) -> MutexGuard<'_, Option<Command>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
