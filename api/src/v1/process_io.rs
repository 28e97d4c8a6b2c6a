//! A process's output, input and signals. These go straight to the sandbox's worker. They are not jobs, and
//! take no idempotency key.

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use berm_core::accounts::credit;
use berm_core::engine::sandboxes::Profile;
use berm_core::environments::processes::services;
use berm_protocol::agent::Reply;
use berm_protocol::agent::processes::{Control, OutputRequest, Selector, Stream};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_protocol::rpc::Operation;
use berm_types::envelopes::Data;
use berm_types::failure::{Code, Failure};
use berm_types::id::EnvironmentId;
use berm_types::processes::{
    DROPPED_HEADER, Delivered, NewSignal, NewSize, OFFSET_HEADER, OutputStream, Process, ProcessStatus,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::processes::read;
use super::terminal;
use crate::http::auth::Caller;
use crate::http::body::{self, BodyReader};
use crate::http::check::{self, Check};
use crate::http::input::{Id, ItemId, NoFields, Query};
use crate::http::reply::{self, Result};
use crate::openapi::Binary;
use crate::rpc;
use crate::state::Routes;

/// The most input in one request.
const INPUT_LIMIT: u64 = 1 << 30;

/// The signals that a client can send, with their numbers in Linux.
const SIGNALS: [(&str, i32); 9] = [
    ("HUP", 1),
    ("INT", 2),
    ("QUIT", 3),
    ("KILL", 9),
    ("USR1", 10),
    ("USR2", 12),
    ("TERM", 15),
    ("CONT", 18),
    ("STOP", 19),
];
/// The signals whose purpose is to end a process.
const ENDING_SIGNALS: [&str; 4] = ["INT", "QUIT", "KILL", "TERM"];

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_process_output))
        .routes(routes!(send_process_input))
        .routes(routes!(signal_process))
        .routes(routes!(resize_process))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct OutputQuery {
    /// The default is `stdout`.
    #[param(inline)]
    stream: Option<OutputStream>,
    /// The number of bytes to skip at the start of the stream.
    offset: Option<u64>,
    /// Keep streaming new output until the process has ended.
    follow: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct InputQuery {
    /// Close the process's standard input after these bytes.
    close: Option<bool>,
}

impl Check for OutputQuery {}
impl Check for InputQuery {}
impl Check for NewSignal {}
impl Check for NewSize {}

/// Read what a process has printed
#[utoipa::path(
    get, path = "/v1/environments/{id}/processes/{processId}/output", tag = "Processes", params(OutputQuery),
    responses((
        status = 200, body = Binary, content_type = "application/octet-stream",
        headers(
            ("Output-Offset" = u64, description = "The offset in the stream at which the body begins."),
            ("Dropped-Bytes" = u64, description = "How many of the requested bytes had been dropped to make room for newer ones.")
        )
    ))
)]
async fn get_process_output(
    caller: Caller,
    Id(environment): Id<EnvironmentId>,
    ItemId(id): ItemId,
    Query(query): Query<OutputQuery>,
) -> Result<Response> {
    let process = read(&caller, &environment, &id).await?;
    let sandbox = caller.sandbox(environment.as_str()).await?;
    let has_memory = sandbox.worker_id.is_some() || sandbox.hibernated_memory().is_some();
    if !has_memory && !will_restart(&process) {
        let message = "The process's output was in the sandbox's memory, and the sandbox has stopped since.";
        return Err(Failure::new(Code::NotFound, message).into());
    }
    let stream = match query.stream.unwrap_or_default() {
        OutputStream::Stdout => Stream::Stdout,
        OutputStream::Stderr => Stream::Stderr,
    };
    let offset = query.offset.unwrap_or(0);
    let request = OutputRequest { id, stream, offset, follow: query.follow.unwrap_or(false) };
    let mut replies =
        rpc::call_sandbox(&caller, environment.as_str(), Operation::ProcessOutput(request)).await?;
    let Reply::Count(start) = replies.next().await? else { return Err(rpc::protocol_violation().into()) };
    let offsets =
        [(OFFSET_HEADER, start.to_string()), (DROPPED_HEADER, start.saturating_sub(offset).to_string())];
    Ok(([(CONTENT_TYPE, "application/octet-stream")], offsets, replies.into_body_at_once()).into_response())
}

/// Write to a process's standard input
#[utoipa::path(
    post, path = "/v1/environments/{id}/processes/{processId}/input", tag = "Processes", params(InputQuery),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, body = Data<Delivered>))
)]
async fn send_process_input(
    caller: Caller,
    Id(environment): Id<EnvironmentId>,
    ItemId(id): ItemId,
    Query(query): Query<InputQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Data<Delivered>>> {
    let process = read(&caller, &environment, &id).await?;
    require_alive(&process)?;
    // The process may be a shell, so input can start new work.
    credit::require(&mut *caller.db().await?, &caller.scope().account_id, Profile::Environment).await?;
    caller.action.record_repeated(&caller.api.pool).await?;
    let mut reader = BodyReader::new(&headers, body, INPUT_LIMIT, Code::PayloadTooLarge)?;
    let mut delivered = Delivered { bytes: 0 };
    while let Some(mut chunk) = reader.next().await? {
        while !chunk.is_empty() {
            let piece = chunk.split_to(chunk.len().min(MAX_PAYLOAD_BYTES));
            delivered.bytes += piece.len() as u64;
            control(&caller, &process, Control::Input(piece)).await?;
        }
    }
    if query.close.unwrap_or(false) {
        control(&caller, &process, Control::CloseInput).await?;
    }
    Ok(reply::data(delivered))
}

/// Send a signal to a process and its children
///
/// After `INT`, `QUIT`, `TERM` or `KILL`, a service does not start again.
#[utoipa::path(
    post, path = "/v1/environments/{id}/processes/{processId}/signal", tag = "Processes", request_body = NewSignal,
    responses((status = 200, description = "The process, which may not have reacted yet.", body = Data<Process>))
)]
async fn signal_process(
    caller: Caller,
    Id(environment): Id<EnvironmentId>,
    ItemId(id): ItemId,
    _: Query<NoFields>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Data<Process>>> {
    let request: NewSignal = body::json(&headers, body).await?.body;
    let (name, number) = find_signal(request.signal.as_deref().unwrap_or("TERM"))?;
    let process = read(&caller, &environment, &id).await?;
    caller.action.record_alone(&caller.api.pool).await?;
    // This comes first, because the sandbox may stop while the service is still exiting.
    let has_ended = ENDING_SIGNALS.contains(&name)
        && services::disable_restart(&mut *caller.db().await?, &process.id).await?;
    if !has_ended {
        require_alive(&process)?;
        control(&caller, &process, Control::Signal(number)).await?;
    }
    Ok(reply::data(read(&caller, &environment, &id).await?))
}

/// Change the size of a process's pseudo-terminal
#[utoipa::path(
    post, path = "/v1/environments/{id}/processes/{processId}/resize", tag = "Processes", request_body = NewSize,
    responses((status = 200, body = Data<Process>))
)]
async fn resize_process(
    caller: Caller,
    Id(environment): Id<EnvironmentId>,
    ItemId(id): ItemId,
    _: Query<NoFields>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Data<Process>>> {
    let process = read(&caller, &environment, &id).await?;
    let NewSize { cols, rows } = body::json(&headers, body).await?.body;
    let size = terminal::size(Some(cols), Some(rows))?;
    check::require(process.pty, "pty", "was not set for this process, so it has no size")?;
    require_alive(&process)?;
    caller.action.record_repeated(&caller.api.pool).await?;
    control(&caller, &process, Control::Resize(size)).await?;
    Ok(reply::data(process))
}

/// Takes a signal's name in any case, with or without `SIG`, or its number.
fn find_signal(given: &str) -> Result<(&'static str, i32), Failure> {
    let upper_case = given.trim().to_ascii_uppercase();
    let wanted = upper_case.strip_prefix("SIG").unwrap_or(&upper_case);
    let found = SIGNALS.into_iter().find(|(name, number)| *name == wanted || number.to_string() == wanted);
    let names = SIGNALS.map(|(name, _)| name).join(", ");
    found.ok_or_else(|| Failure::invalid(format!("`signal` must be one of {names}.")))
}

/// Whether the process is a service that starts with its sandbox.
fn will_restart(process: &Process) -> bool {
    process.status == ProcessStatus::Lost && process.restart
}

fn require_alive(process: &Process) -> Result<(), Failure> {
    if process.status == ProcessStatus::Running || will_restart(process) {
        return Ok(());
    }
    Err(Failure::new(Code::ProcessEnded, "The process has ended."))
}

/// Wakes the sandbox if need be. The control is delivered at most once.
async fn control(caller: &Caller, process: &Process, control: Control) -> Result<()> {
    let operation = Operation::ControlProcess(Selector::Id(process.id.to_string()));
    Ok(rpc::call_sandbox(caller, process.environment_id.as_str(), operation).await?.deliver(&control).await?)
}
