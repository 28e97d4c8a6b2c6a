use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use berm_core::engine::sandboxes;
use berm_core::workflows::work::Work;
use berm_storage::Object;
use berm_types::id::{EnvironmentId, JobId};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::input::{Id, Query};
use crate::http::reply::Result;
use crate::jobs::{admission, waiting};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(get_environment_diff))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct DiffQuery {
    /// The id of one of the Environment's checkpoints.
    from: String,
}

impl Check for DiffQuery {
    fn check(&self) -> Checked {
        check::length("from", &self.from, 1..=200)
    }
}

/// Read all that has changed in `/workspace` since a checkpoint, as one patch for `git apply`
///
/// The request waits for the Environment's earlier jobs.
#[utoipa::path(
    get, path = "/v1/environments/{id}/diff", tag = "Environments", params(DiffQuery),
    responses((status = 200, body = String, content_type = "text/x-diff"))
)]
async fn get_environment_diff(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(query): Query<DiffQuery>,
) -> Result<Response> {
    let job = JobId::random();
    let work = Work::Diff { snapshot_id: query.from };
    let mut db = caller.api.pool.begin().await?;
    let sandbox = sandboxes::find_and_lock(&mut db, caller.scope(), id.as_str()).await?;
    admission::submit(&mut db, &sandbox, &job, &work, admission::Client::Waits).await?;
    db.commit().await?;

    waiting::until_succeeded(&caller.api, caller.scope(), &job, work.allowed_time()).await?;
    let patch = caller.api.store.read(&Object::upload(&sandbox.account_id, &job), 0).await?;
    Ok(([(CONTENT_TYPE, "text/x-diff")], Body::from_stream(patch)).into_response())
}
