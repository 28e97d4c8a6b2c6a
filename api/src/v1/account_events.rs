//! The events of a whole account, as a list or as a stream.

use std::convert::Infallible;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::ACCEPT;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use berm_core::db::page::Window;
use berm_core::engine::account_events;
use berm_types::envelopes::List;
use berm_types::events::{AccountEvent, EVENT_STREAM};
use berm_types::failure::{Code, Failure};
use futures::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::input::{Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

const POLL_EVERY: Duration = Duration::from_millis(250);
const EVENTS_PER_READ: i64 = 500;
/// The id of the position before the oldest event.
const START: &str = "0";

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_account_events))
}

/// List the account's events, or follow them
///
/// With `Accept: text/event-stream`, the response is a stream of server-sent events. Each has an event's `id` as
/// its id, and the event as its data. The stream begins with the next event, or after `Last-Event-ID`.
#[utoipa::path(
    get, path = "/v1/events", tag = "Events",
    params(Paging, ("Last-Event-ID" = Option<String>, Header, description = "Resume a stream after this event. `0` is before the oldest event.")),
    responses((status = 200, body = List<AccountEvent>))
)]
async fn list_account_events(
    caller: Caller,
    Query(paging): Query<Paging>,
    headers: HeaderMap,
) -> Result<Response> {
    let text_of =
        |name: &str| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    if text_of(ACCEPT.as_str()).is_some_and(|accepted| accepted.contains(EVENT_STREAM)) {
        return follow(caller, text_of("last-event-id").filter(|id| !id.is_empty())).await;
    }
    Ok(reply::list(account_events::list(&caller.api.pool, caller.scope(), paging.window()).await?)
        .into_response())
}

async fn follow(caller: Caller, last_id: Option<String>) -> Result<Response> {
    let pool = &caller.api.pool;
    let permit = caller.api.fairness.open_event_stream(&caller.scope().account_id)?;
    let last_seen = match last_id.as_deref() {
        Some(START) => None,
        Some(id) => {
            let message =
                "`Last-Event-ID` names no event. It may be older than events are kept. Start again from `0`.";
            Some(
                account_events::get(pool, caller.scope(), id)
                    .await?
                    .ok_or(Failure::new(Code::NotFound, message))?,
            )
        }
        None => {
            account_events::list(pool, caller.scope(), Window { limit: 1, ..Window::ALL }).await?.items.pop()
        }
    };
    // A message with only an id lets a client resume even if no event has come before it is disconnected.
    let first = Event::default().id(last_seen.as_ref().map_or(START, |event| event.id.as_str()));
    let reader = Reader { caller, position: last_seen.map_or(0, |event| event.seq), _permit: permit };
    let later = stream::unfold(reader, async |mut reader| Some((stream::iter(reader.next().await?), reader)))
        .flatten();
    let messages = stream::iter([first]).chain(later).map(Ok::<_, Infallible>);
    Ok(Sse::new(messages).keep_alive(KeepAlive::default()).into_response())
}

struct Reader {
    caller: Caller,
    /// The `seq` up to which events have been read.
    position: i64,
    _permit: OwnedSemaphorePermit,
}

impl Reader {
    /// Waits for some events. After an error or at a shutdown the stream ends, and the client resumes it.
    async fn next(&mut self) -> Option<Vec<Event>> {
        let api = &self.caller.api;
        loop {
            let reading =
                account_events::read_after(&api.pool, self.caller.scope(), self.position, EVENTS_PER_READ);
            let stretch = api.shutdown.run_until_cancelled(reading).await?.ok()?;
            if stretch.end == self.position {
                tokio::time::sleep(POLL_EVERY).await;
                continue;
            }
            self.position = stretch.end;
            let as_message =
                |event: &AccountEvent| Event::default().id(event.id.as_str()).json_data(event).ok();
            return stretch.events.iter().map(as_message).collect();
        }
    }
}
