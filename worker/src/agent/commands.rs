//! Commands: processes whose output and exit come back on the channel of their request.

use std::time::Duration;

use anyhow::Result;
use berm_protocol::agent::{Exec, Exit, Input, Reply, Request};
use berm_protocol::link::Channel;
use berm_types::processes::OutputStream;

use super::{Agent, Content, FAST_TIMEOUT, protocol_error, receive_reply};

/// A command that runs in the guest. Dropping this kills it.
pub struct Command {
    channel: Channel,
    timeout: Duration,
    /// More output than this breaks the protocol.
    bytes_left: usize,
}

/// What to do with a command that may not run to its end here.
#[derive(Clone, Copy, PartialEq)]
pub enum Interruption {
    Kill,
    /// Leave it in the guest, for [`Agent::continue_command`].
    Park,
}

impl Agent {
    /// Runs a process to its end, or kills it once `kill` resolves. Its output goes to `on_output`.
    pub async fn exec(
        &self,
        exec: Exec,
        input: Option<Content>,
        kill: impl Future<Output = ()>,
        on_output: impl FnMut(OutputStream, &[u8]),
    ) -> Result<Exit> {
        let command = self.start_command(exec, input).await?;
        let interruption = async {
            kill.await;
            Interruption::Kill
        };
        self.follow_command(command, interruption, on_output).await?.ok_or_else(protocol_error)
    }

    pub async fn start_command(&self, exec: Exec, input: Option<Content>) -> Result<Command> {
        let Exec { timeout, output_limit, .. } = exec;
        let mut channel = self.open(Request::Exec(Exec { takes_input: input.is_some(), ..exec })).await?;
        if let Some(input) = input {
            self.send_content(&mut channel, input).await?;
        }
        Ok(Command { channel, timeout, bytes_left: output_limit })
    }

    /// Goes on with the parked command. The limits are those that it was started with.
    pub async fn continue_command(&self, timeout: Duration, output_limit: usize) -> Result<Command> {
        Ok(Command { channel: self.open(Request::ContinueExec).await?, timeout, bytes_left: output_limit })
    }

    /// Passes the command's output to `on_output` until it has ended. Returns `None` if it was parked instead.
    pub async fn follow_command(
        &self,
        mut command: Command,
        interruption: impl Future<Output = Interruption>,
        mut on_output: impl FnMut(OutputStream, &[u8]),
    ) -> Result<Option<Exit>> {
        self.with_timeout(command.timeout + FAST_TIMEOUT, async {
            let interruption = tokio::select! {
                exit = command.collect_output(&mut on_output) => return exit?.map(Some).ok_or_else(protocol_error),
                interruption = interruption => interruption,
            };
            let interrupting = async {
                let input = if interruption == Interruption::Park { Input::Park } else { Input::Kill };
                command.channel.send(&input).await.ok();
                match command.collect_output(&mut on_output).await? {
                    None if interruption == Interruption::Kill => Err(protocol_error()),
                    exit => Ok(exit),
                }
            };
            self.with_timeout(FAST_TIMEOUT, interrupting).await
        })
        .await
    }
}

impl Command {
    /// Returns `None` if the guest says that it has parked the command.
    async fn collect_output(
        &mut self,
        on_output: &mut impl FnMut(OutputStream, &[u8]),
    ) -> Result<Option<Exit>> {
        loop {
            let (stream, piece) = match receive_reply(&mut self.channel).await? {
                Reply::Output(piece) => (OutputStream::Stdout, piece),
                Reply::ErrorOutput(piece) => (OutputStream::Stderr, piece),
                Reply::Exit(exit) => return Ok(Some(exit)),
                Reply::Parked => return Ok(None),
                _ => return Err(protocol_error()),
            };
            self.bytes_left = self.bytes_left.checked_sub(piece.len()).ok_or_else(protocol_error)?;
            on_output(stream, &piece);
        }
    }
}
