//! `berm shell`.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::process::ExitCode;

use anyhow::{Result, bail};
use berm_types::terminal::{ClientMessage, ServerMessage};
use clap::Args;
use futures::{SinkExt, StreamExt};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::ReaderStream;

use super::api::with_query;
use super::printing::with_spinner;
use super::sandboxes::{ENVIRONMENT, Target};
use super::websocket::{Socket, connect};
use super::{Client, runs};
use crate::signals::on_signal;

/// Ctrl-D twice: the first flushes an unfinished line, and the second signals the end of input.
const END_OF_INPUT: &[u8] = b"\x04\x04";
/// The most output that may be on its way to a person. Ctrl-C takes effect behind at most this much.
const OUTPUT_WINDOW_BYTES: u64 = 64 << 10;

#[derive(Args)]
pub struct Command {
    #[command(flatten)]
    target: Target,
    /// The user to run as [default: the Environment's user, or else root]
    #[arg(long, short)]
    user: Option<String>,
    /// A command to run instead of an interactive shell
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

/// While this guard lives, every key goes to the guest, including Ctrl-C.
struct RawMode {
    original: Termios,
}

impl RawMode {
    fn enter() -> Result<Self> {
        let original = tcgetattr(stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self { original })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(stdin(), OptionalActions::Drain, &self.original).ok();
    }
}

struct WindowSize {
    cols: u16,
    rows: u16,
}

impl WindowSize {
    fn current() -> Self {
        match tcgetwinsize(stdin()) {
            Ok(size) if size.ws_col > 0 && size.ws_row > 0 => {
                Self { cols: size.ws_col.min(1000), rows: size.ws_row.min(1000) }
            }
            _ => Self { cols: 80, rows: 24 },
        }
    }
}

/// Connects standard input and output to the remote terminal, until its program exits.
async fn relay(socket: Socket) -> Result<ExitCode> {
    let (mut sender, mut receiver) = socket.split();
    let mut resizes = signal(SignalKind::window_change())?;
    let end_of_input = futures::stream::once(async { Ok(END_OF_INPUT.into()) });
    let mut input = std::pin::pin!(ReaderStream::new(tokio::io::stdin()).chain(end_of_input).fuse());
    let (count_printed, mut printed_bytes) = watch::channel(0);
    printed_bytes.mark_changed();
    let is_interactive = stdin().is_terminal();
    let send_input = async {
        loop {
            let message = tokio::select! {
                Some(Ok(bytes)) = input.next() => Message::Binary(bytes),
                _ = printed_bytes.changed(), if is_interactive => {
                    let total_bytes = *printed_bytes.borrow() + OUTPUT_WINDOW_BYTES;
                    Message::text(serde_json::to_string(&ClientMessage::Allow { total_bytes })?)
                }
                _ = resizes.recv() => {
                    let WindowSize { cols, rows } = WindowSize::current();
                    Message::text(serde_json::to_string(&ClientMessage::Resize { cols, rows })?)
                }
            };
            // If sending fails, `print_output` reports why the connection ended.
            sender.send(message).await.ok();
        }
    };
    let print_output = async {
        loop {
            let Some(Ok(message)) = receiver.next().await else { bail!("the connection was lost") };
            match message {
                Message::Binary(bytes) => {
                    stdout().write_all(&bytes)?;
                    stdout().flush()?;
                    count_printed.send_modify(|count| *count += bytes.len() as u64);
                }
                Message::Text(text) => {
                    let ServerMessage::Exit { exit_code } = serde_json::from_str(&text)?;
                    return Ok(exit_code.into());
                }
                Message::Close(frame) => {
                    bail!("the terminal was closed: {}", frame.map(|frame| frame.reason).unwrap_or_default())
                }
                _ => {}
            }
        }
    };
    tokio::select! {
        result = send_input => result,
        result = print_output => result,
    }
}

impl Command {
    pub async fn run(self, Client { api, .. }: &Client) -> Result<ExitCode> {
        let size = WindowSize::current();
        let cols = size.cols.to_string();
        let rows = size.rows.to_string();
        let command = runs::to_script(&self.command)?;
        let query = [
            ("cols", Some(&*cols)),
            ("rows", Some(&*rows)),
            ("command", Some(&*command)),
            ("user", self.user.as_deref()),
        ];
        let path = ENVIRONMENT.resolve_path(api, &self.target.name).await? + "/terminal";
        let socket = with_spinner("Starting", connect(api, &with_query(&path, query))).await?;
        let signalled = on_signal()?;
        let _raw_mode = if stdin().is_terminal() { Some(RawMode::enter()?) } else { None };
        signalled.run_until_cancelled(relay(socket)).await.unwrap_or(Ok(runs::EXIT_CANCELLED.into()))
    }
}
