//! `berm env spawn`, `ps`, `logs`, `input` and `kill`.

use std::io::{Write, stderr, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_types::failure::Code;
use berm_types::id::ProcessId;
use berm_types::processes::{DROPPED_HEADER, NewProcess, NewSignal, OutputStream, Process, ProcessStatus};
use berm_types::runs::ExecStatus;
use clap::{Args, Subcommand};
use reqwest::Method;
use tokio::io::AsyncReadExt;

use super::api::{Api, with_query};
use super::printing::{Columns, note, with_spinner};
use super::reply::{Identified, Untyped, WithJson};
use super::runs::{self, Script, read_secrets};
use super::sandboxes::{ENVIRONMENT, Limit, Target};
use super::{Client, parse_key_value};

const COLUMNS: Columns = &[
    ("ID", "/id"),
    ("NAME", "/name"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("SERVICE", "/restart"),
    ("STARTED", "/startedAt"),
    ("COMMAND", "/command"),
    ("ERROR", "/error/message"),
];
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// How long `kill` waits for the process to end.
const KILL_WAIT_SECONDS: u32 = 10;

#[derive(Subcommand)]
pub enum Command {
    /// Start a process that keeps running after this command has returned, and print its id
    Spawn(Box<SpawnOptions>),
    /// List an Environment's processes
    Ps {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print a process's standard output and standard error
    Logs {
        #[command(flatten)]
        target: ProcessTarget,
        /// Keep printing until the process ends, and exit with its exit code
        #[arg(long, short)]
        follow: bool,
    },
    /// Copy this command's standard input to a process that was spawned with --stdin or --pty
    Input {
        #[command(flatten)]
        target: ProcessTarget,
        /// Close the process's standard input afterwards
        #[arg(long)]
        close: bool,
    },
    /// End a process, or send it another signal. A service that is ended does not start again
    Kill {
        #[command(flatten)]
        target: ProcessTarget,
        /// The signal to send, without waiting for its effect: HUP, INT, QUIT, KILL, USR1, USR2, TERM, CONT or
        /// STOP [default: send TERM, and wait 10 s for the process to end]
        #[arg(long, short)]
        signal: Option<String>,
    },
}

#[derive(Args)]
pub struct SpawnOptions {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    script: Script,
    /// A name for the process, to use in place of its id
    #[arg(long = "name", value_name = "NAME")]
    process_name: Option<String>,
    /// Make the process a service, which starts again after a stop, a crash, a rollback or a fork
    #[arg(long)]
    restart: bool,
    /// Let the Environment pause while the process runs. A request wakes the Environment again
    #[arg(long)]
    no_keep_awake: bool,
    /// Set an environment variable for the process
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    env: Vec<(String, String)>,
    /// Pass a variable from your shell to the process as a secret. The value is stored encrypted, and is
    /// masked in the process's output
    #[arg(long, value_name = "NAME")]
    secret_env: Vec<String>,
    /// The folder that the process starts in [default: /workspace]
    #[arg(long)]
    cwd: Option<String>,
    /// The user to run as [default: the Environment's user, or else root]
    #[arg(long, short)]
    user: Option<String>,
    /// Keep the process's standard input open, for `berm env input`
    #[arg(long)]
    stdin: bool,
    /// Run the process on a pseudo-terminal
    #[arg(long)]
    pty: bool,
    /// Kill the process after this many seconds [default: no limit]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
}

impl SpawnOptions {
    fn into_request(self) -> Result<NewProcess> {
        Ok(NewProcess {
            command: self.script.text()?,
            name: self.process_name,
            env: Some(self.env.into_iter().collect()),
            secret_env: Some(read_secrets("--secret-env", &self.secret_env)?),
            cwd: self.cwd,
            user: self.user,
            stdin: Some(self.stdin),
            pty: Some(self.pty),
            timeout_seconds: self.timeout.map(i64::from),
            keep_awake: Some(!self.no_keep_awake),
            restart: Some(self.restart),
        })
    }
}

#[derive(Args)]
pub struct ProcessTarget {
    #[command(flatten)]
    environment: Target,
    /// The process's name or id. If several processes have had the name, the newest is used
    process: String,
}

impl ProcessTarget {
    /// Returns the route of the process.
    async fn resolve_path(&self, api: &Api) -> Result<String> {
        let processes = ENVIRONMENT.resolve_path(api, &self.environment.name).await? + "/processes";
        if self.process.parse::<ProcessId>().is_ok() {
            return Ok(format!("{processes}/{}", self.process));
        }
        ensure!(!self.process.is_empty(), "the process's name is empty");
        let mut newest: Vec<Identified> =
            api.list(&with_query(&processes, [("name", Some(&*self.process))]), 1).await?;
        let Self { environment: Target { name: environment }, process } = self;
        let found = newest.pop().with_context(|| {
            format!("the Environment has no process named {process:?}; see `berm env ps {environment}`")
        })?;
        Ok(format!("{processes}/{}", found.id))
    }
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        match self {
            Self::Spawn(options) => {
                let path = ENVIRONMENT.resolve_path(api, &options.target.name).await? + "/processes";
                let request = options.into_request()?;
                let process: WithJson<Identified> =
                    with_spinner("Starting", api.post(&path, &request)).await?;
                printer.summary(&process, &process.id)?;
            }
            Self::Ps { target, limit } => {
                let path = ENVIRONMENT.resolve_path(api, &target.name).await? + "/processes";
                limit.print_table(client, &path, COLUMNS).await?;
            }
            Self::Logs { target, follow } => {
                return print_logs(api, &target.resolve_path(api).await?, follow).await;
            }
            Self::Input { target, close } => copy_input(api, &target.resolve_path(api).await?, close).await?,
            Self::Kill { target, signal } => kill(client, &target.resolve_path(api).await?, signal).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn print_logs(api: &Api, path: &str, follow: bool) -> Result<ExitCode> {
    let reader = |stream| StreamReader { api, path, stream, offset: 0 };
    let mut output = reader(OutputStream::Stdout);
    let mut errors = reader(OutputStream::Stderr);
    let mut query = "follow=false";
    let mut followed: Option<Process> = None;
    loop {
        let is_whole = tokio::try_join!(output.print(query), errors.print(query))? == (true, true);
        if !follow {
            ensure!(is_whole, "the connection was lost");
            return Ok(ExitCode::SUCCESS);
        }
        // Some proxies end a broken stream as if it were complete. So the output is only known to be complete
        // after a stream that was opened when the process had already exited.
        if let Some(ended) =
            followed.as_ref().filter(|process| is_whole && process.status == ProcessStatus::Exited)
        {
            return exit_code_of(ended);
        }
        if followed.is_some() {
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
        let process: Process = api.get(path).await?;
        let was_restarted = followed.is_some_and(|earlier| earlier.started_at != process.started_at);
        ensure!(
            process.status != ProcessStatus::Lost && !was_restarted,
            "the process was lost: its sandbox has stopped"
        );
        followed = Some(process);
        query = "follow=true";
    }
}

fn exit_code_of(process: &Process) -> Result<ExitCode> {
    let has_timed_out = process.error.as_ref().is_some_and(|error| error.code == Code::TimedOut);
    let status = if has_timed_out { ExecStatus::TimedOut } else { ExecStatus::Completed };
    runs::exit_code(status, process.exit_code, process.error.as_ref())
}

/// Copies one of a process's streams to the same stream of this command.
struct StreamReader<'a> {
    api: &'a Api,
    path: &'a str,
    stream: OutputStream,
    offset: u64,
}

impl StreamReader<'_> {
    /// Goes on from where the last call ended. Returns false if the response broke off.
    async fn print(&mut self, query: &str) -> Result<bool> {
        let api = self.api;
        let path = format!("{}/output?stream={}&offset={}&{query}", self.path, self.stream, self.offset);
        let mut response =
            api.with_retries(async || api.send_once(api.request(Method::GET, &path)).await).await?;
        let dropped =
            response.headers().get(DROPPED_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        if let Some(dropped @ 1u64..) = dropped {
            note(&format!("berm: {dropped} older bytes of {} were dropped", self.stream));
            self.offset += dropped;
        }
        loop {
            let chunk = match response.chunk().await {
                Ok(Some(chunk)) => chunk,
                ending => return Ok(ending.is_ok()),
            };
            self.offset += chunk.len() as u64;
            match self.stream {
                OutputStream::Stdout => stdout().write_all(&chunk).and_then(|()| stdout().flush())?,
                OutputStream::Stderr => stderr().write_all(&chunk)?,
            }
        }
    }
}

/// Sends each piece as it is read. Never retries, because a retry could deliver the input twice.
async fn copy_input(api: &Api, path: &str, close: bool) -> Result<()> {
    let mut input = tokio::io::stdin();
    loop {
        let mut piece = Vec::with_capacity(MAX_PAYLOAD_BYTES);
        let has_ended = input.read_buf(&mut piece).await? == 0;
        if has_ended && !close {
            return Ok(());
        }
        api.send_once(api.request(Method::POST, &format!("{path}/input?close={has_ended}")).body(piece))
            .await?;
        if has_ended {
            return Ok(());
        }
    }
}

async fn kill(Client { api, printer }: &Client, path: &str, signal: Option<String>) -> Result<()> {
    let waits = signal.is_none();
    let request = api.request(Method::POST, &format!("{path}/signal")).json(&NewSignal { signal });
    let signalled: Untyped = api.decode_reply(api.send_once(request).await?.json().await?)?;
    if !waits {
        return printer.confirm(&signalled, "The signal was sent.");
    }
    let process: WithJson<Process> =
        with_spinner("Waiting", api.get(&format!("{path}?wait={KILL_WAIT_SECONDS}"))).await?;
    if process.status == ProcessStatus::Running {
        bail!(
            "the process is still running {KILL_WAIT_SECONDS} s after SIGTERM; `--signal KILL` ends it by force"
        );
    }
    printer.confirm(&process, "The process is no longer running.")
}
