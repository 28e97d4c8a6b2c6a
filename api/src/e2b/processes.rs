//! The calls of `process.Process`. A start is a job. Input, signals and output go straight to the worker.

use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::response::Response;
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use berm_core::engine::sandboxes::Sandbox;
use berm_core::environments::processes::{self, Launch, NewProcess, Spec};
use berm_core::workflows::work::Work;
use berm_protocol::agent::processes::{Attach, Control, PROCESS_LIMIT, Program, Selector};
use berm_protocol::agent::{Reply, TerminalSize};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_protocol::rpc::Operation;
use berm_types::environments::Variables;
use berm_types::failure::{Code, Failure};
use berm_types::id::{JobId, ProcessId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use sqlx::PgConnection;
use tokio::time::sleep;

use super::agent_caller::{AgentCaller, check_path};
use super::process_events;
use crate::http::check::{self, Check, Checked};
use crate::http::connect::{self, Messages, ServerStream, Unary};
use crate::http::reply::{Error, Result};
use crate::rpc::{self, ReplyStream};
use crate::v1::terminal;

/// The most bytes in a program's arguments, and in each set of variables. Together they fit in one message to
/// the agent.
const ARGUMENT_BYTES_LIMIT: usize = 256 << 10;
const VARIABLE_BYTES_LIMIT: usize = 256 << 10;
/// The most arguments, and the most variables in each set.
const ITEM_LIMIT: usize = 4096;
/// The most memory that a list of processes may take.
const LIST_BYTES_LIMIT: usize = 32 << 20;
/// How much of a command line `/v1` shows.
const SHOWN_COMMAND_CHARS: usize = 2000;
/// Most starts have succeeded by this time, and so never read their job.
const FIRST_JOB_CHECK_AFTER: Duration = Duration::from_millis(100);
/// How long after its start the output of a process may take to arrive.
const ATTACH_LIMIT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
pub struct StartRequest {
    process: ProcessConfig,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct ProcessConfig {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: Variables,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Pty {
    size: Size,
}

#[derive(Deserialize)]
struct Size {
    cols: Option<u16>,
    rows: Option<u16>,
}

impl Pty {
    fn size(&self) -> Result<TerminalSize, Failure> {
        terminal::size(self.size.cols, self.size.rows)
    }
}

impl Check for StartRequest {
    fn check(&self) -> Checked {
        let ProcessConfig { cmd, args, envs, cwd } = &self.process;
        check::length("process.cmd", cmd, 1..=4096)?;
        let argument_bytes: usize = args.iter().map(String::len).sum();
        let is_within_limits = args.len() <= ITEM_LIMIT && argument_bytes <= ARGUMENT_BYTES_LIMIT;
        check::require(
            is_within_limits,
            "process.args",
            "must have at most 4096 entries, and take at most 256 KiB",
        )?;
        check_variables("process.envs", envs)?;
        cwd.iter().try_for_each(|cwd| check_path("process.cwd", cwd))?;
        self.tag.iter().try_for_each(|tag| check::length("tag", tag, 0..=1024))
    }
}

/// Takes any name that Linux takes, as E2B does.
pub fn check_variables(field: &str, env: &Variables) -> Checked {
    let is_within_limits = env.len() <= ITEM_LIMIT && check::total_bytes(env) <= VARIABLE_BYTES_LIMIT;
    check::require(is_within_limits, field, "must have at most 4096 variables, and take at most 256 KiB")?;
    let are_names = env.keys().all(|name| !name.is_empty() && !name.contains('='));
    check::require(are_names, field, "must not have a name that is empty or holds `=`")
}

/// The client's deadline is also the process's timeout. The process outlives a dropped connection.
pub async fn start(caller: AgentCaller, request: ServerStream<StartRequest>) -> Result<Response> {
    let ServerStream { message, timing } = request;
    let takes_input = message.stdin.unwrap_or(true);
    let ProcessConfig { cmd, args, envs, cwd } = message.process;
    let cwd = cwd.filter(|cwd| !cwd.is_empty()).or(caller.sandbox.default_cwd.clone());
    let program =
        Program { argv: [vec![cmd], args].concat(), env: envs.into_iter().collect(), cwd, tag: message.tag };
    let terminal = message.pty.as_ref().map(Pty::size).transpose()?;
    let launch = Launch { program, terminal, timeout: timing.timeout };
    let (id, job) = (ProcessId::random(), JobId::random());
    submit_spawn(&caller, &id, &job, &launch, takes_input).await?;
    match timing.until_deadline(attach_at_start(&caller, id, &job)).await {
        Ok(replies) => process_events::respond(timing, replies).await,
        Err(error) => Err(withdraw_spawn(&caller, &job, error.into_failure()).await.into()),
    }
}

async fn submit_spawn(
    caller: &AgentCaller,
    id: &ProcessId,
    job: &JobId,
    launch: &Launch,
    takes_input: bool,
) -> Result<()> {
    let spec = Spec {
        command: shown_command(&launch.program.argv),
        env: Variables::new(),
        cwd: None,
        user: Some(caller.user.clone()),
        stdin: takes_input,
        pty: launch.terminal.is_some(),
        timeout_seconds: None,
        start_command: None,
    };
    let process = NewProcess {
        id,
        name: None,
        spec,
        program: Some(launch),
        secret_env: None,
        keep_awake: false,
        restart: false,
    };
    let record = async |db: &mut PgConnection, sandbox: &Sandbox| {
        processes::create(db, &caller.api.key, sandbox, process).await
    };
    caller.submit(job, &Work::Spawn { id: id.clone() }, record).await
}

/// The command line for `/v1`, which is stored unencrypted. The SDKs' Git helpers put passwords in their
/// commands, so the text ends where one may begin.
fn shown_command(argv: &[String]) -> String {
    let may_hold_password =
        |word: &str| word.contains("password=") || (word.contains("://") && word.contains('@'));
    let line = argv.join(" ");
    let safe: String = line.split_inclusive(' ').take_while(|word| !may_hold_password(word)).collect();
    let mut shown: String = safe.chars().take(SHOWN_COMMAND_CHARS).collect();
    if shown.len() < line.len() {
        shown.push('…');
    }
    shown
}

/// The agent answers once the process exists, so the output need not wait for the job to be recorded as ended.
async fn attach_at_start(caller: &AgentCaller, id: ProcessId, job: &JobId) -> Result<ReplyStream> {
    let attach = Operation::Attach(Attach::FromStart(id.to_string()));
    let work = Work::Spawn { id };
    tokio::select! {
        attached = caller.call(attach) => attached,
        error = failure_to_attach(caller, job, &work) => Err(error),
    }
}

/// A client that gets an error may send its command again. So a start that is still queued must never happen, and
/// the error must say so if the process may have started.
async fn withdraw_spawn(caller: &AgentCaller, job: &JobId, failure: Failure) -> Failure {
    let has_not_started = caller.withdraw(job).await.unwrap_or(false);
    if has_not_started || matches!(failure.code, Code::TimedOut | Code::Interrupted | Code::SandboxNotRunning)
    {
        return failure;
    }
    Failure::new(
        failure.code,
        format!("The command may be running, but its output cannot be read. {}", failure.message),
    )
}

/// Resolves if the process did not start, or if its guest ended right afterwards.
async fn failure_to_attach(caller: &AgentCaller, job: &JobId, work: &Work) -> Error {
    sleep(FIRST_JOB_CHECK_AFTER).await;
    if let Err(error) = caller.until_succeeded(job, work).await {
        return error;
    }
    sleep(ATTACH_LIMIT).await;
    Failure::new(
        Code::Interrupted,
        "The process has started, but its output was lost. The outcome is unknown.",
    )
    .into()
}

/// Names a process by exactly one of its fields.
#[derive(Deserialize)]
struct ProcessSelector {
    pid: Option<u32>,
    tag: Option<String>,
}

impl ProcessSelector {
    fn get(&self) -> Result<Selector, Failure> {
        match (self.pid, &self.tag) {
            (Some(pid), None) => Ok(Selector::Pid(pid)),
            (None, Some(tag)) => {
                check::length("process.tag", tag, 0..=1024).map(|()| Selector::Tag(tag.clone()))
            }
            _ => Err(Failure::invalid("`process` must have either `pid` or `tag`.")),
        }
    }
}

/// A request about one process, with the fields of all such calls.
#[derive(Deserialize)]
pub struct ProcessRequest {
    process: ProcessSelector,
    input: Option<Input>,
    pty: Option<Pty>,
    /// By name or by number.
    #[serde(default)]
    signal: Value,
}

impl Check for ProcessRequest {}

/// In base64. A process has either a pipe or a terminal, so the two fields mean the same here.
#[derive(Deserialize)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

impl Input {
    fn bytes(self) -> Result<Bytes, Failure> {
        // Protobuf's JSON allows both alphabets, with or without padding.
        let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        let encoded = self.stdin.or(self.pty).unwrap_or_default().replace('-', "+").replace('_', "/");
        let decoded = GeneralPurpose::new(&base64::alphabet::STANDARD, config).decode(encoded);
        Ok(decoded.map_err(|_| Failure::invalid("`input` is not base64."))?.into())
    }
}

fn required<T>(field: &str, value: Option<T>) -> Result<T, Failure> {
    value.ok_or_else(|| Failure::invalid(format!("`{field}` is required.")))
}

/// Sends what the process prints from now on.
pub async fn connect(caller: AgentCaller, request: ServerStream<ProcessRequest>) -> Result<Response> {
    let attach = Operation::Attach(Attach::FromNow(request.message.process.get()?));
    let replies = request.timing.until_deadline(caller.call(attach)).await?;
    process_events::respond(request.timing, replies).await
}

#[derive(Deserialize)]
pub struct ListRequest {}

impl Check for ListRequest {}

pub async fn list(caller: AgentCaller, _: Unary<ListRequest>) -> Result<Json<Value>> {
    let programs = running_programs(caller.call(Operation::ListPrograms).await?).await?;
    let describe = |(pid, Program { argv, env, cwd, tag }): (u32, Program)| {
        let (cmd, args) = argv.split_first().unzip();
        let config = json!({ "cmd": cmd, "args": args, "envs": Variables::from_iter(env), "cwd": cwd });
        json!({ "pid": pid, "tag": tag, "config": config })
    };
    Ok(Json(json!({ "processes": programs.into_iter().map(describe).collect::<Vec<_>>() })))
}

/// Collects the replies to `ListPrograms`: the pid and the program of each process.
async fn running_programs(mut replies: ReplyStream) -> Result<Vec<(u32, Program)>> {
    let mut programs = Vec::new();
    let mut bytes = 0;
    loop {
        match replies.next_from_guest().await? {
            Reply::Program { pid, program }
                if programs.len() < PROCESS_LIMIT
                    && program.argv.len() + program.env.len() <= 2 * ITEM_LIMIT + 1 =>
            {
                let variables = program.env.iter().flat_map(|(name, value)| [name, value]);
                let texts = program.argv.iter().chain(variables).chain(&program.cwd).chain(&program.tag);
                bytes += texts.map(|text| size_of::<String>() + text.len()).sum::<usize>();
                if bytes > LIST_BYTES_LIMIT {
                    let message =
                        "The processes' arguments and variables are too large to list: over 32 MiB.";
                    return Err(Failure::new(Code::LimitReached, message).into());
                }
                programs.push((pid, program))
            }
            Reply::Done => return Ok(programs),
            _ => return Err(rpc::protocol_violation().into()),
        }
    }
}

pub async fn send_input(caller: AgentCaller, Unary(request): Unary<ProcessRequest>) -> Result<Json<Value>> {
    write(&caller, &request.process.get()?, required("input", request.input)?).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<ProcessRequest>,
    data: Option<InputData>,
    keepalive: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct InputData {
    input: Input,
}

impl Check for InputEvent {}

pub async fn stream_input(caller: AgentCaller, headers: HeaderMap, body: Body) -> Result<Response> {
    let mut events = Messages::new(&headers, body)?;
    let mut process = None;
    while let Some(event) = events.next::<InputEvent>().await? {
        match (event, &process) {
            (InputEvent { start: Some(start), .. }, _) => process = Some(start.process.get()?),
            (InputEvent { data: Some(data), .. }, Some(process)) => {
                write(&caller, process, data.input).await?
            }
            (InputEvent { keepalive: Some(_), .. }, _) => {}
            _ => {
                return Err(Failure::invalid(
                    "The stream must have `start`, and then `data` or `keepalive`.",
                )
                .into());
            }
        }
    }
    Ok(connect::single_message(&json!({})))
}

pub async fn close_stdin(caller: AgentCaller, Unary(request): Unary<ProcessRequest>) -> Result<Json<Value>> {
    control(&caller, request.process.get()?, Control::CloseInput).await
}

pub async fn resize(caller: AgentCaller, Unary(request): Unary<ProcessRequest>) -> Result<Json<Value>> {
    control(&caller, request.process.get()?, Control::Resize(required("pty", request.pty)?.size()?)).await
}

pub async fn send_signal(caller: AgentCaller, Unary(request): Unary<ProcessRequest>) -> Result<Json<Value>> {
    let signals = [("SIGNAL_SIGKILL", 9), ("SIGNAL_SIGTERM", 15)];
    let known =
        signals.into_iter().find(|(name, number)| request.signal == *name || request.signal == *number);
    let (_, number) =
        known.ok_or(Failure::invalid("`signal` must be `SIGNAL_SIGKILL` or `SIGNAL_SIGTERM`."))?;
    control(&caller, request.process.get()?, Control::Signal(number)).await
}

/// Even empty input fails if the process has ended.
async fn write(caller: &AgentCaller, process: &Selector, input: Input) -> Result<()> {
    let mut bytes = input.bytes()?;
    caller.action.record_repeated(&caller.api.pool).await?;
    loop {
        let piece = bytes.split_to(bytes.len().min(MAX_PAYLOAD_BYTES));
        caller
            .call(Operation::ControlProcess(process.clone()))
            .await?
            .deliver(&Control::Input(piece))
            .await?;
        if bytes.is_empty() {
            return Ok(());
        }
    }
}

async fn control(caller: &AgentCaller, process: Selector, control: Control) -> Result<Json<Value>> {
    caller.action.record_repeated(&caller.api.pool).await?;
    caller.call(Operation::ControlProcess(process)).await?.deliver(&control).await?;
    Ok(Json(json!({})))
}

#[cfg(test)]
mod tests {
    use super::shown_command;

    #[test]
    fn a_shown_command_ends_before_a_password() {
        let shown = |script: &str| shown_command(&["bash".into(), script.into()]);
        assert_eq!(shown("curl https://a.test/é | wc"), "bash curl https://a.test/é | wc");
        assert_eq!(shown("git clone 'https://me:secret@a.test/r' r"), "bash git clone …");
        assert_eq!(shown("printf 'username=me\npassword=secret' | git"), "bash printf …");
        let cut_within_the_password = format!("git clone https://me:{}@a.test", "secret".repeat(500));
        assert_eq!(shown(&cut_within_the_password), "bash git clone …");
    }
}
