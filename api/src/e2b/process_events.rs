//! Turns a process's start, output and end into E2B's events.

use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berm_protocol::agent::processes::Ending;
use berm_protocol::agent::{Exit, Limit, Reply};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::http::connect::Timing;
use crate::http::reply::Result;
use crate::rpc::{self, ReplyStream};

const SIGKILL: u8 = 9;

/// `replies` are those to an `Attach`. The response ends with the process, or at the client's deadline.
pub async fn respond(timing: Timing, mut replies: ReplyStream) -> Result<Response> {
    let Reply::Attached { pid, has_terminal } = replies.next().await? else {
        return Err(rpc::protocol_violation().into());
    };
    let output_name = if has_terminal { "pty" } else { "stdout" };
    let later_events = stream::try_unfold(replies, move |mut replies| async move {
        let event = match replies.next_from_guest().await? {
            Reply::Output(bytes) => json!({ "data": { output_name: BASE64_STANDARD.encode(bytes) } }),
            Reply::ErrorOutput(bytes) => json!({ "data": { "stderr": BASE64_STANDARD.encode(bytes) } }),
            Reply::Ended(ending) => json!({ "end": describe_end(ending) }),
            Reply::Done => return Ok(None),
            _ => return Err(rpc::protocol_violation().into()),
        };
        Ok(Some((wrap(event), replies)))
    });
    let start = wrap(json!({ "start": { "pid": pid } }));
    Ok(timing.respond(stream::iter([Ok(start)]).chain(later_events), wrap(json!({ "keepalive": {} }))))
}

fn wrap(event: Value) -> Value {
    Value::from_iter([("event", event)])
}

/// A process that a signal has ended has the exit code -1.
fn describe_end(Ending { exit, signal }: Ending) -> Value {
    let (exit_code, status) = match (exit, signal.unwrap_or(SIGKILL)) {
        (Exit::Code(code, _), _) if signal.is_none() => (code.into(), format!("exit status {code}")),
        (_, SIGKILL) => (-1, "signal: killed".into()),
        (_, 15) => (-1, "signal: terminated".into()),
        (_, number) => (-1, format!("signal: {number}")),
    };
    let cause = match exit {
        Exit::Code(_, Some(Limit::Memory)) => " (the sandbox ran out of memory)",
        Exit::Code(_, Some(Limit::Docker)) => " (Docker needs a MicroVM, and this sandbox is a container)",
        Exit::Code(_, Some(Limit::Tasks)) => " (the command had too many processes or threads)",
        Exit::TimedOut => " (the command passed its timeout)",
        Exit::Code(_, None) | Exit::Killed => "",
    };
    let mut end = json!({ "exitCode": exit_code, "exited": exit_code >= 0, "status": status });
    if exit_code != 0 {
        end["error"] = format!("{status}{cause}").into();
    }
    end
}
