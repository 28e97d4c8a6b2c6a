//! Forks and snapshots. Both hold a sandbox's files, and on a MicroVM its memory.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::db::page::Window;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes::{self, State};
use berm_core::environments::e2b::snapshots::{self, Filter, Snapshot};
use berm_core::environments::e2b::{self, E2bSandbox, ForkPurpose};
use berm_core::environments::forks::Fork;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::failure::Failure;
use berm_types::id::EnvironmentId;
use berm_types::sandboxes::Isolation;
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::creation::BASE_TEMPLATE;
use super::listing::{check_paging, paging};
use super::{find, lifecycle, starting, views};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Query};
use crate::http::reply::{Error, Result};
use crate::http::surface::e2b_error;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewForks {
    count: Option<usize>,
    timeout: Option<i64>,
}

impl Check for NewForks {
    fn check(&self) -> Checked {
        check::within("count", self.count, 1..=100)?;
        lifecycle::check_timeout(self.timeout)
    }
}

/// One job makes all the forks. Each then starts, or fails to, by itself.
pub async fn fork(Id(id): Id<String>, request: Mutation<NewForks>) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let Mutation { caller, body, .. } = &request;
    let source = find(caller, &id).await?;
    let purpose = ForkPurpose::Sandbox {
        siblings: (1..body.count.unwrap_or(1)).map(|_| EnvironmentId::random()).collect(),
        timeout: starting::timeout(&caller.api, body.timeout)?,
    };
    let work = fork_work(caller, &source, purpose, None).await?;
    let (job, _) = request.perform(source.environment_id.as_str(), work).await?;

    let children = e2b::made_by(&mut *caller.db().await?, &job).await?;
    let starts = children.iter().map(|child| start_fork(&request, child));
    Ok((StatusCode::CREATED, Json(join_all(starts).await)))
}

async fn start_fork(request: &Mutation<NewForks>, child: &E2bSandbox) -> Value {
    match starting::wait_and_issue_tokens(&request.caller, child).await.map_err(Error::into_failure) {
        Ok(sandbox) => json!({ "sandbox": sandbox }),
        Err(failure) => {
            json!({ "error": e2b_error(&starting::delete_unstarted(request, child, failure).await) })
        }
    }
}

/// Unless the client has chosen, the fork gets the source's memory if the source has some that can be saved.
async fn fork_work(
    caller: &Caller,
    source: &E2bSandbox,
    purpose: ForkPurpose,
    memory: Option<bool>,
) -> Result<Work> {
    let is_microvm =
        caller.sandbox(source.environment_id.as_str()).await?.spec.isolation == Isolation::Microvm;
    let has_memory = !matches!(source.guest_state, State::Stopped | State::Failed);
    let memory = memory.unwrap_or(is_microvm && has_memory);
    let child = EnvironmentId::random();
    let labels = source.labels.0.clone();
    Ok(Work::Fork(Fork {
        name: child.to_string(),
        child,
        labels,
        snapshot_id: None,
        memory,
        e2b: Some(purpose),
    }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

impl Check for NewSnapshot {
    fn check(&self) -> Checked {
        let Some(name) = self.name.as_deref().map(without_default_tag) else { return Ok(()) };
        check::length("name", name, 1..=90)?;
        let is_well_formed = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:".contains(c));
        check::require(is_well_formed, "name", "must have only `A-Z a-z 0-9 . _ - / :`")?;
        check::require(name != BASE_TEMPLATE, "name", "cannot be `base`, which is the default image")
    }
}

/// To E2B, `name` and `name:default` are the same.
pub fn without_default_tag(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

fn describe(snapshot: Snapshot) -> Value {
    json!({ "snapshotID": snapshot.id, "names": snapshot.name.as_slice() })
}

pub async fn create_snapshot(
    Id(id): Id<String>,
    request: Mutation<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>)> {
    let source = find(&request.caller, &id).await?;
    let purpose = ForkPurpose::Snapshot {
        name: request.body.name.as_deref().map(without_default_tag).map(String::from),
    };
    let work = fork_work(&request.caller, &source, purpose, request.body.memory).await?;
    let (_, outcome) = request.perform(source.environment_id.as_str(), work).await?;
    let Outcome::Environment(environment) = outcome else {
        return Err(anyhow::anyhow!("a fork has made no Environment").into());
    };
    let filter = Filter { environment: Some(&environment.id), ..Filter::default() };
    let snapshot = newest(&request.caller, filter).await?.ok_or(Failure::not_found("snapshot"))?;
    Ok((StatusCode::CREATED, Json(describe(snapshot))))
}

/// A name stands for the newest snapshot that has it.
pub async fn find_snapshot(caller: &Caller, id_or_name: &str) -> Result<Option<Snapshot>> {
    if id_or_name == BASE_TEMPLATE {
        return Ok(None);
    }
    newest(caller, Filter { id_or_name: Some(without_default_tag(id_or_name)), ..Filter::default() }).await
}

async fn newest(caller: &Caller, filter: Filter<'_>) -> Result<Option<Snapshot>> {
    let window = Window { limit: 1, ..Window::ALL };
    Ok(snapshots::list(&caller.api.pool, caller.scope(), filter, window).await?.items.pop())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SnapshotQuery {
    #[serde(rename = "sandboxID")]
    source: Option<String>,
    name: Option<String>,
    limit: Option<i64>,
    next_token: Option<String>,
}

impl Check for SnapshotQuery {
    fn check(&self) -> Checked {
        check_paging(self.limit, &self.next_token)
    }
}

pub async fn list_snapshots(caller: Caller, Query(query): Query<SnapshotQuery>) -> Result<Response> {
    let filter = Filter {
        id_or_name: query.name.as_deref().map(without_default_tag),
        source: query.source.as_deref(),
        environment: None,
    };
    let window = paging(query.limit, &query.next_token).window();
    Ok(views::page(snapshots::list(&caller.api.pool, caller.scope(), filter, window).await?.map(describe)))
}

/// Given a name, deletes every snapshot that has it. Sandboxes that were started from them are unaffected.
pub async fn delete_snapshots(request: &Mutation, id_or_name: &str) -> Result<()> {
    let scope = request.caller.scope();
    let filter = Filter { id_or_name: Some(without_default_tag(id_or_name)), ..Filter::default() };
    let found = snapshots::list(&request.caller.api.pool, scope, filter, Window::ALL).await?.items;
    let delete_all = async |db: &mut PgConnection| {
        for snapshot in &found {
            let locked = sandboxes::find_and_lock(db, scope, snapshot.environment_id.as_str()).await?;
            submit::submit_internal(db, &locked, &Work::Delete).await?;
        }
        Ok(())
    };
    request.record_once(Receipt::of(&id_or_name, None), delete_all).await?;
    Ok(())
}
