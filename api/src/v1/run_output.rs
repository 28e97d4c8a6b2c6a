//! A Run's output, live or whole, and its patch.

use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use berm_core::engine::executions::unfinished_character_bytes;
use berm_core::engine::sandboxes;
use berm_core::environments::runs::{self, RecordKind};
use berm_protocol::agent::Reply;
use berm_protocol::rpc::{Call, Operation};
use berm_types::failure::{Code, Failure};
use berm_types::id::{RunId, SandboxId};
use berm_types::runs::{ExecStatus, Run};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::runs::read;
use crate::http::auth::Caller;
use crate::http::check::Check;
use crate::http::input::{Id, Nothing, Query};
use crate::http::reply::Result;
use crate::jobs::waiting;
use crate::openapi::Binary;
use crate::rpc::Answers;
use crate::state::Routes;

/// How often a Run that is not live is looked at, and one whose worker is silent.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Most Runs start at once, so the looks begin this close together and grow apart.
const FIRST_LOOK: Duration = Duration::from_millis(5);
const DOUBT_AFTER: Duration = Duration::from_secs(5);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(follow_run)).routes(routes!(get_run_output)).routes(routes!(get_run_diff))
}

/// Reads a Run's output from wherever that is by now: nowhere yet, its worker, or its record.
struct Follower {
    caller: Caller,
    sandbox: SandboxId,
    id: RunId,
    offset: u64,
    /// Whether to wait for the Run's end.
    follow: bool,
    source: Source,
    began: Instant,
}

enum Source {
    Unknown,
    Live(Box<Answers>),
    Recorded(BoxStream<'static, anyhow::Result<Bytes>>),
}

impl Follower {
    async fn new(caller: Caller, id: RunId, offset: u64, follow: bool) -> Result<Self> {
        let sandbox = caller.sandbox(read(&caller, &id).await?.environment_id.as_str()).await?.id;
        Ok(Self { caller, sandbox, id, offset, follow, source: Source::Unknown, began: Instant::now() })
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        let piece = loop {
            match &mut self.source {
                Source::Recorded(pieces) => break pieces.try_next().await?,
                Source::Live(answers) => match tokio::time::timeout(DOUBT_AFTER, answers.receive()).await {
                    Ok(Ok(Reply::Output(piece))) => break Some(piece),
                    Ok(Ok(Reply::Done)) if !self.follow => break None,
                    Err(_) if read(&self.caller, &self.id).await?.finished_at.is_none() => {}
                    _ => {
                        waiting::until_ended(
                            &self.caller,
                            &read(&self.caller, &self.id).await?.job_id,
                            LOOK_EVERY,
                        )
                        .await?;
                        self.source = Source::Unknown;
                    }
                },
                Source::Unknown => match read(&self.caller, &self.id).await? {
                    Run { status: ExecStatus::Queued, .. } if !self.follow => break None,
                    run => self.source = self.find(&run).await?,
                },
            }
        };
        self.offset += piece.as_ref().map_or(0, |piece| piece.len() as u64);
        Ok(piece)
    }

    async fn find(&mut self, run: &Run) -> Result<Source> {
        if run.finished_at.is_some() {
            let output = runs::output(&mut *self.caller.db().await?, &self.id).await?;
            let part = |start| RecordKind::Output.part(&self.sandbox, &self.id, start);
            return Ok(Source::Recorded(output.read(&self.caller.api.store, part, self.offset).await?));
        } else if self.caller.api.shutdown.is_cancelled() {
            return Err(Failure::new(Code::Interrupted, "The API is shutting down.").into());
        }
        let operation = Operation::Output { run: self.id.clone(), offset: self.offset, follow: self.follow };
        let address = match run.status {
            ExecStatus::Running => {
                sandboxes::touch_and_locate(&mut *self.caller.db().await?, &self.sandbox).await?
            }
            _ => None,
        };
        if let Some(address) = address
            && let Some(answers) =
                Answers::from(&self.caller.api, &address, &Call { sandbox: self.sandbox.clone(), operation })
                    .await
        {
            return Ok(Source::Live(answers.into()));
        }
        tokio::time::sleep((self.began.elapsed() / 16).clamp(FIRST_LOOK, LOOK_EVERY)).await;
        Ok(Source::Unknown)
    }
}

/// One server-sent event.
#[derive(ToSchema)]
struct RunEvent {
    /// The offset in the output at which it ends.
    id: String,
    /// `output` or `end`.
    event: &'static str,
    /// JSON.
    data: String,
}

/// Turns output into events that end between characters, and then the settled Run into a last one.
async fn next_event(
    (mut follower, mut held): (Follower, Vec<u8>),
) -> Result<(RunEvent, Option<(Follower, Vec<u8>)>)> {
    loop {
        let piece = follower.next().await?;
        held.extend(piece.iter().flatten());
        let held_back = if piece.is_some() { unfinished_character_bytes(&held) } else { 0 };
        let rest = held.split_off(held.len() - held_back);
        let id = (follower.offset - rest.len() as u64).to_string();
        if !held.is_empty() {
            let data = serde_json::json!({ "text": String::from_utf8_lossy(&held) }).to_string();
            return Ok((RunEvent { id, event: "output", data }, Some((follower, rest))));
        } else if piece.is_none() {
            let data = serde_json::to_string(&read(&follower.caller, &follower.id).await?)?;
            return Ok((RunEvent { id, event: "end", data }, None));
        }
        held = rest;
    }
}

/// Follow a Run: `output` events with `text`, then `end` with the settled Run
#[utoipa::path(
    get, path = "/v1/runs/{id}/events", tag = "Runs",
    params(("Last-Event-ID" = Option<u64>, Header, description = "An event's id is the offset in the output at which it ends.")),
    responses((status = 200, body = RunEvent, content_type = "text/event-stream"))
)]
async fn follow_run(
    caller: Caller,
    Id(id): Id<RunId>,
    _: Query<Nothing>,
    headers: HeaderMap,
) -> Result<Response> {
    let offset = headers
        .get("last-event-id")
        .filter(|id| !id.is_empty())
        .map_or(Some(0), |id| id.to_str().ok()?.parse::<u32>().ok());
    let offset = offset.ok_or(Failure::invalid("`Last-Event-ID` is not one that an event has had."))?;
    let start = Some((Follower::new(caller, id, offset.into(), true).await?, Vec::new()));
    // On an error the stream ends without `end`, and the client resumes.
    let events = stream::unfold(start, async |state| next_event(state?).await.ok())
        .map(|RunEvent { id, event, data }| Event::default().id(id).event(event).data(data));
    Ok(Sse::new(events.map(Ok::<_, std::convert::Infallible>))
        .keep_alive(KeepAlive::default())
        .into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct OutputQuery {
    /// Goes on as the Run prints, and ends once that has settled.
    follow: Option<bool>,
    /// How many bytes to leave out at the start.
    offset: Option<u32>,
}

impl Check for OutputQuery {}

/// Read the exact bytes that a Run has printed, up to 64 MiB
#[utoipa::path(get, path = "/v1/runs/{id}/output", tag = "Runs", params(OutputQuery), responses((status = 200, body = Binary, content_type = "application/octet-stream")))]
async fn get_run_output(
    caller: Caller,
    Id(id): Id<RunId>,
    Query(query): Query<OutputQuery>,
) -> Result<Response> {
    let follower =
        Follower::new(caller, id, query.offset.unwrap_or(0).into(), query.follow.unwrap_or(false)).await?;
    let pieces = stream::try_unfold(follower, async |mut follower| {
        follower.next().await.map(|piece| piece.map(|piece| (piece, follower))).map_err(|error| error.0)
    });
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(pieces)).into_response())
}

/// Read what a Run changed in `/workspace`, as a patch for `git apply`
#[utoipa::path(get, path = "/v1/runs/{id}/diff", tag = "Runs", responses((status = 200, body = String, content_type = "text/x-diff")))]
async fn get_run_diff(caller: Caller, Id(id): Id<RunId>, _: Query<Nothing>) -> Result<Response> {
    let run = read(&caller, &id).await?;
    if run.finished_at.is_none() {
        return Err(Failure::new(Code::RunUnfinished, "The Run has not ended yet.").into());
    } else if run.diff.is_none() {
        return Err(Failure::new(Code::NotFound, "The Run has no diff. Its `error` says why.").into());
    }
    let sandbox = caller.sandbox(run.environment_id.as_str()).await?;
    let patch = runs::patch(&mut *caller.db().await?, &id).await?;
    // With its length, a patch that is cut short on the way cannot pass for whole.
    let headers = [(CONTENT_TYPE, "text/x-diff".into()), (CONTENT_LENGTH, patch.bytes.to_string())];
    let content =
        patch.read(&caller.api.store, |start| RecordKind::Patch.part(&sandbox.id, &id, start), 0).await?;
    Ok((headers, Body::from_stream(content)).into_response())
}
