use axum::Json;
use axum::response::Response;
use berm_core::apps::commits;
use berm_core::workflows::work::Work;
use berm_types::apps::{App, Commit, NewCommit, Restore};
use berm_types::envelopes::Results;
use berm_types::id::AppId;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_commit, list_commits)).routes(routes!(restore_commit))
}

impl Check for NewCommit {
    fn check(&self) -> Checked {
        check::line("message", self.message.trim_end(), 240)
    }
}

/// Commit all changes and back them up
#[utoipa::path(
    post, path = "/api/apps/{id}/commits", tag = "Apps", request_body = NewCommit,
    responses((status = 200, description = "The new commit, or the current one if nothing changed.", body = Commit))
)]
async fn create_commit(Id(id): Id<AppId>, request: Mutation<NewCommit>) -> Result<Response> {
    let message = request.body.message.trim_end().into();
    let created_by = request.caller.token.id.to_string();
    request.submit(id.as_str(), Work::Commit { message, created_by }).await
}

/// List commits, including automatic commits
#[utoipa::path(
    get, path = "/api/apps/{id}/commits", tag = "Apps", params(Paging),
    responses((status = 200, body = Results<Commit>))
)]
async fn list_commits(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(paging): Query<Paging>,
) -> Result<Json<Results<Commit>>> {
    caller.sandbox(id.as_str()).await?;
    Ok(reply::results(commits::list(&caller.api.pool, &id, paging.window()).await?))
}

impl Check for Restore {
    fn check(&self) -> Checked {
        check::length("commit_id", &self.commit_id, 1..=200)
    }
}

/// Commit any unsaved work, then reset HEAD and the files to a listed commit
#[utoipa::path(post, path = "/api/apps/{id}/restore", tag = "Apps", request_body = Restore, responses((status = 200, body = App)))]
async fn restore_commit(Id(id): Id<AppId>, request: Mutation<Restore>) -> Result<Response> {
    request.submit(id.as_str(), Work::Restore { commit_id: request.body.commit_id.clone() }).await
}
