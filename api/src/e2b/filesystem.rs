//! The calls of `filesystem.Filesystem`. A change is a job. Reads and watches go straight to the worker.

use axum::Json;
use axum::response::Response;
use berm_protocol::agent::Reply;
use berm_protocol::filesystem::{Entry, EntryKind, FileEvent, FileEventKind, Inspection, PathChange, Watch};
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use chrono::DateTime;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::agent_caller::{AgentCaller, check_path};
use crate::http::check::{self, Check, Checked};
use crate::http::connect::{ServerStream, Unary};
use crate::http::reply::Result;
use crate::rpc::{self, ReplyStream};

/// The most memory that the entries or events of one response may take.
const RESPONSE_BYTES_LIMIT: usize = 64 << 20;

/// A request about one path, with the fields of all such calls. An empty path is the user's home folder.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PathRequest {
    path: String,
    depth: u32,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
}

impl Check for PathRequest {
    fn check(&self) -> Checked {
        check_path("path", &self.path)
    }
}

impl PathRequest {
    fn into_watch(self) -> Watch {
        Watch { path: self.path, is_recursive: self.recursive, includes_entries: self.include_entry }
    }
}

pub async fn stat(caller: AgentCaller, Unary(request): Unary<PathRequest>) -> Result<Json<Value>> {
    Ok(Json(json!({ "entry": describe(&read_entry(&caller, request.path).await?) })))
}

pub async fn read_entry(caller: &AgentCaller, path: String) -> Result<Entry> {
    let mut found = collect(caller.inspect(Inspection::Stat { path }).await?).await?;
    Ok(found.entries.pop().ok_or_else(rpc::protocol_violation)?)
}

pub async fn list(caller: AgentCaller, Unary(request): Unary<PathRequest>) -> Result<Json<Value>> {
    let listing = Inspection::List { path: request.path, depth: request.depth.max(1) };
    let found = collect(caller.inspect(listing).await?).await?;
    Ok(Json(Value::from_iter([("entries", found.entries.iter().map(describe).collect::<Value>())])))
}

pub async fn make_folder(caller: AgentCaller, Unary(request): Unary<PathRequest>) -> Result<Json<Value>> {
    change(&caller, PathChange::MakeFolder { path: request.path }).await
}

pub async fn remove(caller: AgentCaller, Unary(request): Unary<PathRequest>) -> Result<Json<Value>> {
    // An unset variable in the client must not remove the home folder.
    check::require(!request.path.is_empty(), "path", "must not be empty")?;
    change(&caller, PathChange::Remove { path: request.path }).await
}

#[derive(Deserialize)]
pub struct MoveRequest {
    source: String,
    destination: String,
}

impl Check for MoveRequest {
    fn check(&self) -> Checked {
        for (field, path) in [("source", &self.source), ("destination", &self.destination)] {
            check::require(!path.is_empty(), field, "must not be empty")?;
            check_path(field, path)?;
        }
        Ok(())
    }
}

pub async fn move_path(caller: AgentCaller, Unary(request): Unary<MoveRequest>) -> Result<Json<Value>> {
    change(&caller, PathChange::Move { source: request.source, destination: request.destination }).await
}

async fn change(caller: &AgentCaller, change: PathChange) -> Result<Json<Value>> {
    let made = caller.change_paths(&JobId::random(), change).await?;
    Ok(Json(made.first().map_or(json!({}), |entry| json!({ "entry": describe(entry) }))))
}

/// Streams events until the client leaves, or its deadline passes.
pub async fn watch(caller: AgentCaller, request: ServerStream<PathRequest>) -> Result<Response> {
    let ServerStream { message, timing } = request;
    let mut replies = timing.until_deadline(caller.inspect(Inspection::Watch(message.into_watch()))).await?;
    if replies.next().await? != Reply::Ready {
        return Err(rpc::protocol_violation().into());
    }
    let batches = stream::try_unfold(replies, async |mut replies| -> Result<_> {
        match replies.next_from_guest().await? {
            Reply::Events(events) => Ok(Some((stream::iter(events).map(Ok), replies))),
            Reply::Done => Ok(None),
            _ => Err(rpc::protocol_violation().into()),
        }
    });
    let events = batches.try_flatten().map_ok(|event| json!({ "filesystem": describe_event(&event) }));
    Ok(timing.respond(stream::iter([Ok(json!({ "start": {} }))]).chain(events), json!({ "keepalive": {} })))
}

pub async fn create_watcher(caller: AgentCaller, Unary(request): Unary<PathRequest>) -> Result<Json<Value>> {
    let mut replies = caller.inspect(Inspection::CreateWatcher(request.into_watch())).await?;
    let Reply::Count(watcher) = replies.next().await? else { return Err(rpc::protocol_violation().into()) };
    collect(replies).await?;
    Ok(Json(json!({ "watcherId": watcher.to_string() })))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatcherRequest {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

impl Check for WatcherRequest {}

impl WatcherRequest {
    fn id(&self) -> Result<u64, Failure> {
        self.watcher_id.parse().map_err(|_| Failure::not_found("watcher"))
    }
}

pub async fn take_events(caller: AgentCaller, Unary(request): Unary<WatcherRequest>) -> Result<Json<Value>> {
    let found = collect(caller.inspect(Inspection::TakeEvents { watcher: request.id()? }).await?).await?;
    Ok(Json(Value::from_iter([("events", found.events.iter().map(describe_event).collect::<Value>())])))
}

pub async fn remove_watcher(
    caller: AgentCaller,
    Unary(request): Unary<WatcherRequest>,
) -> Result<Json<Value>> {
    collect(caller.inspect(Inspection::RemoveWatcher { watcher: request.id()? }).await?).await?;
    Ok(Json(json!({})))
}

#[derive(Default)]
struct Found {
    entries: Vec<Entry>,
    events: Vec<FileEvent>,
}

/// Reads the replies up to their end.
async fn collect(mut replies: ReplyStream) -> Result<Found> {
    let mut found = Found::default();
    let mut bytes = 0;
    while bytes <= RESPONSE_BYTES_LIMIT {
        match replies.next_from_guest().await? {
            Reply::Entries(entries) => {
                bytes += entries.iter().map(Entry::size_in_memory).sum::<usize>();
                found.entries.extend(entries);
            }
            Reply::Events(events) => {
                bytes += events.iter().map(FileEvent::size_in_memory).sum::<usize>();
                found.events.extend(events);
            }
            Reply::Done => return Ok(found),
            _ => return Err(rpc::protocol_violation().into()),
        }
    }
    let message =
        format!("The response would be over {} MiB. Ask about a smaller folder.", RESPONSE_BYTES_LIMIT >> 20);
    Err(Failure::new(Code::LimitReached, message).into())
}

fn describe(entry: &Entry) -> Value {
    let kind = match entry.kind {
        EntryKind::File => "FILE_TYPE_FILE",
        EntryKind::Folder => "FILE_TYPE_DIRECTORY",
        EntryKind::BrokenSymlink => "FILE_TYPE_SYMLINK",
    };
    let mut described = json!({
        "name": entry.name(),
        "type": kind,
        "path": entry.path,
        // Protobuf's JSON has 64-bit numbers as strings.
        "size": entry.size.to_string(),
        "mode": entry.mode,
        "permissions": permissions(entry),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": DateTime::from_timestamp_nanos(entry.modified_unix_nanos),
        "metadata": entry.metadata,
    });
    if let Some(target) = &entry.symlink_target {
        described["symlinkTarget"] = target.as_str().into();
        described["isSymlink"] = true.into();
    }
    described
}

/// Such as `-rw-r--r--`. E2B marks a symlink with a capital `L`.
fn permissions(entry: &Entry) -> String {
    let kind = match entry.kind {
        _ if entry.symlink_target.is_some() => 'L',
        EntryKind::Folder => 'd',
        _ => '-',
    };
    let bits = (0..9).rev().zip("rwxrwxrwx".chars());
    let letters = bits.map(|(bit, letter)| if entry.mode & (1 << bit) == 0 { '-' } else { letter });
    [kind].into_iter().chain(letters).collect()
}

fn describe_event(event: &FileEvent) -> Value {
    let kind = match event.kind {
        FileEventKind::Create => "EVENT_TYPE_CREATE",
        FileEventKind::Write => "EVENT_TYPE_WRITE",
        FileEventKind::Remove => "EVENT_TYPE_REMOVE",
        FileEventKind::Rename => "EVENT_TYPE_RENAME",
        FileEventKind::Chmod => "EVENT_TYPE_CHMOD",
    };
    let mut described = json!({ "name": event.name, "type": kind });
    if let Some(entry) = &event.entry {
        described["entry"] = describe(entry);
    }
    described
}
