//! A Run's output, live or recorded, and its patch.

use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use berm_core::engine::executions::unfinished_character_bytes;
use berm_core::engine::sandboxes;
use berm_core::environments::runs::streams::StreamFilter;
use berm_core::environments::runs::{self, RecordAddress, RecordKind};
use berm_protocol::agent::Reply;
use berm_protocol::rpc::{Call, Operation};
use berm_types::failure::{Code, Failure};
use berm_types::id::RunId;
use berm_types::processes::OutputStream;
use berm_types::runs::{ExecStatus, Run};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::runs::read;
use crate::http::auth::Caller;
use crate::http::check::{self, Check};
use crate::http::input::{Id, NoFields, Query};
use crate::http::reply::Result;
use crate::jobs::waiting;
use crate::openapi::Binary;
use crate::rpc::ReplyStream;
use crate::state::Routes;

/// The longest pause between polls of a Run whose output cannot be streamed from its worker.
const LONGEST_POLL_PAUSE: Duration = Duration::from_millis(100);
/// The first pause between polls. Most Runs start at once, so polling starts fast and slows down.
const FIRST_POLL_PAUSE: Duration = Duration::from_millis(5);
/// After this long without a reply from the worker, check whether the Run has ended.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(follow_run)).routes(routes!(get_run_output)).routes(routes!(get_run_diff))
}

/// Reads a Run's output from its worker while the Run is running, and from its record afterwards. Waits while
/// the Run is queued.
struct OutputReader {
    caller: Caller,
    address: RecordAddress,
    id: RunId,
    /// `None` is both streams together.
    stream: Option<OutputStream>,
    offset: u64,
    /// Whether to wait for the Run's end.
    follow: bool,
    source: Source,
    began: Instant,
}

/// What a reader does when it has caught up with a Run that is still going.
#[derive(Clone, Copy, PartialEq)]
enum AtEnd {
    Wait,
    Stop,
}

enum Source {
    /// Not located yet, or the last source has ended.
    Unknown,
    Live(Box<ReplyStream>),
    Recorded(BoxStream<'static, anyhow::Result<Bytes>>),
}

impl OutputReader {
    async fn new(
        caller: Caller,
        id: RunId,
        stream: Option<OutputStream>,
        offset: u64,
        at_end: AtEnd,
    ) -> Result<Self> {
        let follow = at_end == AtEnd::Wait;
        let run = read(&caller, &id).await?;
        let rule = "needs a Run that was made with `separateStreams`. This Run's streams shared one pipe";
        check::require(stream.is_none() || run.separate_streams, "stream", rule)?;
        let address = RecordAddress::find(&mut *caller.db().await?, &id, RecordKind::Output).await?;
        Ok(Self {
            caller,
            address,
            id,
            stream,
            offset,
            follow,
            source: Source::Unknown,
            began: Instant::now(),
        })
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        let chunk = loop {
            match &mut self.source {
                Source::Recorded(chunks) => break chunks.try_next().await?,
                Source::Live(replies) => match tokio::time::timeout(SILENCE_TIMEOUT, replies.receive()).await
                {
                    Ok(Ok(Reply::Output(chunk))) => break Some(chunk),
                    Ok(Ok(Reply::Done)) if !self.follow => break None,
                    // The Run is quiet, but still running.
                    Err(_) if read(&self.caller, &self.id).await?.finished_at.is_none() => {}
                    _ => {
                        let job = read(&self.caller, &self.id).await?.job_id;
                        waiting::until_ended(&self.caller, &job, LONGEST_POLL_PAUSE).await?;
                        self.source = Source::Unknown;
                    }
                },
                Source::Unknown => match read(&self.caller, &self.id).await? {
                    Run { status: ExecStatus::Queued, .. } if !self.follow => break None,
                    run => self.source = self.locate(&run).await?,
                },
            }
        };
        self.offset += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        Ok(chunk)
    }

    /// Opens the source of the output. If there is none yet, pauses briefly and returns `Source::Unknown`.
    async fn locate(&mut self, run: &Run) -> Result<Source> {
        if run.finished_at.is_some() {
            return Ok(Source::Recorded(self.read_record().await?));
        } else if self.caller.api.shutdown.is_cancelled() {
            return Err(Failure::new(Code::Interrupted, "The API is shutting down.").into());
        }
        // A Run that is being moved has no worker, and all that it has printed is saved.
        if !self.follow && self.has_no_worker().await? {
            return Ok(Source::Recorded(self.read_record().await?));
        }
        let operation = Operation::Output {
            run: self.id.clone(),
            stream: self.stream,
            offset: self.offset,
            follow: self.follow,
        };
        let address = match run.status {
            ExecStatus::Running => {
                sandboxes::touch_and_locate(&mut *self.caller.db().await?, &self.address.sandbox).await?
            }
            _ => None,
        };
        if let Some(address) = address
            && let Some(replies) = ReplyStream::open(
                &self.caller.api,
                &address,
                &Call { sandbox: self.address.sandbox.clone(), operation },
            )
            .await
        {
            return Ok(Source::Live(replies.into()));
        }
        tokio::time::sleep((self.began.elapsed() / 16).clamp(FIRST_POLL_PAUSE, LONGEST_POLL_PAUSE)).await;
        Ok(Source::Unknown)
    }

    async fn has_no_worker(&mut self) -> Result<bool> {
        let sandbox = sandboxes::read(&mut *self.caller.db().await?, &self.address.sandbox).await?;
        Ok(sandbox.is_none_or(|sandbox| sandbox.worker_id.is_none()))
    }

    async fn read_record(&mut self) -> Result<BoxStream<'static, anyhow::Result<Bytes>>> {
        let store = &self.caller.api.store;
        let mut output = runs::output(&mut *self.caller.db().await?, &self.id).await?;
        let address = &self.address;
        let Some(stream) = self.stream else { return Ok(output.read(store, address, self.offset).await?) };

        let switches = std::mem::take(&mut output.stream_switches);
        let mut filter = StreamFilter::new(stream, self.offset);
        let combined = output.read(store, address, 0).await?;
        Ok(combined.map_ok(move |chunk| filter.apply(&chunk, &switches).into()).boxed())
    }
}

/// One server-sent event.
#[derive(ToSchema)]
struct RunEvent {
    /// The byte offset in the output at which this event ends.
    id: String,
    /// `output` or `end`.
    event: &'static str,
    /// The event's payload, as JSON.
    data: String,
}

/// Turns a Run's output into `output` events, followed by one `end` event with the finished Run.
struct EventReader {
    output: OutputReader,
    /// The start of a UTF-8 character that is held back, so that no event splits a character.
    partial_character: Vec<u8>,
    has_ended: bool,
}

impl EventReader {
    async fn next(&mut self) -> Result<Option<RunEvent>> {
        while !self.has_ended {
            let chunk = self.output.next().await?;
            let mut text = std::mem::take(&mut self.partial_character);
            if let Some(chunk) = &chunk {
                text.extend_from_slice(chunk);
                let complete_bytes = text.len() - unfinished_character_bytes(&text);
                self.partial_character = text.split_off(complete_bytes);
            }
            let id = (self.output.offset - self.partial_character.len() as u64).to_string();
            if !text.is_empty() {
                let data = serde_json::json!({ "text": String::from_utf8_lossy(&text) }).to_string();
                return Ok(Some(RunEvent { id, event: "output", data }));
            }
            if chunk.is_none() {
                let data = serde_json::to_string(&read(&self.output.caller, &self.output.id).await?)?;
                self.has_ended = true;
                return Ok(Some(RunEvent { id, event: "end", data }));
            }
        }
        Ok(None)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct EventQuery {
    /// Follow only this stream of a Run that has `separateStreams`.
    #[param(inline)]
    stream: Option<OutputStream>,
}

impl Check for EventQuery {}

/// Follow a Run as server-sent events
///
/// Each `output` event has a piece of the output in `text`. A final `end` event has the finished Run.
#[utoipa::path(
    get, path = "/v1/runs/{id}/events", tag = "Runs",
    params(EventQuery, ("Last-Event-ID" = Option<u64>, Header, description = "Resume after the event with this id.")),
    responses((status = 200, body = RunEvent, content_type = "text/event-stream"))
)]
async fn follow_run(
    caller: Caller,
    Id(id): Id<RunId>,
    Query(query): Query<EventQuery>,
    headers: HeaderMap,
) -> Result<Response> {
    let offset = headers
        .get("last-event-id")
        .filter(|id| !id.is_empty())
        .map_or(Some(0), |id| id.to_str().ok()?.parse::<u32>().ok());
    let offset = offset.ok_or(Failure::invalid("`Last-Event-ID` is not one that an event has had."))?;
    let output = OutputReader::new(caller, id, query.stream, offset.into(), AtEnd::Wait).await?;
    let reader = EventReader { output, partial_character: Vec::new(), has_ended: false };
    // On an error the stream ends without `end`, and the client resumes.
    let events = stream::unfold(reader, async |mut reader| {
        let RunEvent { id, event, data } = reader.next().await.ok().flatten()?;
        Some((Event::default().id(id).event(event).data(data), reader))
    });
    Ok(Sse::new(events.map(Ok::<_, std::convert::Infallible>))
        .keep_alive(KeepAlive::default())
        .into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct OutputQuery {
    /// Read only this stream of a Run that has `separateStreams`. `offset` then counts only its bytes.
    #[param(inline)]
    stream: Option<OutputStream>,
    /// Keep streaming new output until the Run has finished.
    follow: Option<bool>,
    /// The number of bytes to skip at the start.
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
    let at_end = if query.follow.unwrap_or(false) { AtEnd::Wait } else { AtEnd::Stop };
    let reader =
        OutputReader::new(caller, id, query.stream, query.offset.unwrap_or(0).into(), at_end).await?;
    let chunks = stream::try_unfold(reader, async |mut reader| {
        reader.next().await.map(|chunk| chunk.map(|chunk| (chunk, reader))).map_err(|error| error.0)
    });
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(chunks)).into_response())
}

/// Read what a Run changed in `/workspace`, as a patch for `git apply`
#[utoipa::path(get, path = "/v1/runs/{id}/diff", tag = "Runs", responses((status = 200, body = String, content_type = "text/x-diff")))]
async fn get_run_diff(caller: Caller, Id(id): Id<RunId>, _: Query<NoFields>) -> Result<Response> {
    let run = read(&caller, &id).await?;
    if run.finished_at.is_none() {
        return Err(Failure::new(Code::RunUnfinished, "The Run has not ended yet.").into());
    } else if run.diff.is_none() {
        return Err(Failure::new(Code::NotFound, "The Run has no diff. Its `error` says why.").into());
    }
    let address = RecordAddress::find(&mut *caller.db().await?, &id, RecordKind::Patch).await?;
    let patch = runs::patch(&mut *caller.db().await?, &id).await?;
    // `Content-Length` lets a client detect a patch that was truncated in transit.
    let headers = [(CONTENT_TYPE, "text/x-diff".into()), (CONTENT_LENGTH, patch.bytes.to_string())];
    let content = patch.read(&caller.api.store, &address, 0).await?;
    Ok((headers, Body::from_stream(content)).into_response())
}
