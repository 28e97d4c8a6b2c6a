//! The last steps of a create, a connect or a fork: wait until the sandbox answers, and give the client its
//! tokens.

use berm_core::engine::sandboxes;
use berm_core::environments::e2b::deadlines::{self, Timeout};
use berm_core::environments::e2b::{E2bSandbox, grants};
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_protocol::rpc::Operation;
use berm_types::failure::{Code, Failure};
use serde_json::Value;

use super::views;
use crate::http::auth::Caller;
use crate::http::idempotency::Mutation;
use crate::http::reply::Result;
use crate::rpc::{self, Callee};
use crate::state::Api;

/// The timeout of a request that has none.
pub const DEFAULT_TIMEOUT_SECONDS: i32 = 300;

pub fn timeout(api: &Api, seconds: Option<i64>) -> Result<Timeout> {
    Ok(Timeout {
        seconds: seconds.map_or(Ok(DEFAULT_TIMEOUT_SECONDS), i32::try_from)?,
        start_seconds: api.settings.wait_seconds.try_into()?,
    })
}

/// Starts the sandbox if need be, lets its timeout begin, and returns the response for the client.
pub async fn wait_and_issue_tokens(caller: &Caller, sandbox: &E2bSandbox) -> Result<Value> {
    // Any call starts a stopped sandbox, and is answered only once the sandbox runs.
    let mut replies = rpc::call(&caller.api, &Callee::of_e2b(sandbox), Operation::ListPrograms).await?;
    replies.next_from_guest().await?;

    let mut db = caller.api.pool.begin().await?;
    let locked = sandboxes::find_and_lock(&mut db, caller.scope(), sandbox.environment_id.as_str()).await?;
    deadlines::mark_started(&mut db, &locked).await?;
    grants::add(&mut db, &sandbox.environment_id, &caller.token.id).await?;
    db.commit().await?;
    Ok(views::with_tokens(caller, sandbox))
}

/// Deletes a new sandbox that did not start, because its client never learns its id. Returns `failure`.
///
/// The sandbox stays if a retry with the same key could still succeed. It also stays if an earlier request
/// with the same key has succeeded.
pub async fn delete_unstarted<T>(request: &Mutation<T>, sandbox: &E2bSandbox, failure: Failure) -> Failure {
    let is_transient = matches!(
        failure.code,
        Code::RequestTimeout | Code::DatabaseUnavailable | Code::Interrupted | Code::SandboxNotRunning
    );
    if request.key_given && is_transient {
        return failure;
    }
    let deleting = async {
        let mut db = request.caller.api.pool.begin().await?;
        if let Some(locked) = sandboxes::lock(&mut db, &sandbox.sandbox_id).await?
            && !deadlines::has_started(&mut db, &locked).await?
        {
            submit::submit_internal(&mut db, &locked, &Work::Delete).await?;
        }
        anyhow::Ok(db.commit().await?)
    };
    if let Err(error) = deleting.await {
        tracing::warn!("a sandbox that did not start is left until its deadline: {error:#}");
    }
    match failure.code {
        Code::RequestTimeout => Failure::new(
            Code::CapacityUnavailable,
            "The sandbox did not start in time. The workers may have no room for it.",
        ),
        _ => failure,
    }
}
