//! An account's own images, and the shared ones. What an operator pulls or imports is shared.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::builds::scratch_files;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::images;
use berm_core::workflows::image_jobs::{self, ImageSource, ImageWork};
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use berm_types::images::{Image, ImageName, Pull};
use sqlx::PgConnection;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::body::BodyReader;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::{Mutation, Upload};
use crate::http::input::{Id, NameSearch, NoFields, Query};
use crate::http::reply::{self, Result};
use crate::openapi::Binary;
use crate::scratch;
use crate::state::Routes;

/// How long a request waits for its image. The job goes on after that.
const WAIT_LIMIT: Duration = Duration::from_secs(24 * 3600);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(pull_image, list_images)).routes(routes!(
        get_image,
        import_image,
        delete_image
    ))
}

impl Check for Pull {
    fn check(&self) -> Checked {
        check::length("reference", &self.reference, 1..=512)?;
        check::require(
            self.username.is_some() == self.password.is_some(),
            "password",
            "goes together with `username`",
        )
    }
}

async fn read(caller: &Caller, name: &ImageName) -> Result<Json<Data<Image>>> {
    Ok(reply::data(images::get(&mut *caller.db().await?, &caller.scope().account_id, name).await?))
}

async fn record<T>(
    request: &Mutation<T>,
    job: &JobId,
    name: &ImageName,
    source: ImageSource,
    login: Option<(&String, &String)>,
) -> Result<Receipt> {
    let caller = &request.caller;
    let work = ImageWork {
        name: name.clone(),
        scratch_files: Vec::from_iter(matches!(source, ImageSource::Upload).then(|| job.to_string())),
        source,
        token: caller.token.id.clone(),
        is_operator: caller.token.operator,
        sealed: caller.api.key.seal(job.as_str(), &login)?,
    };
    let record = async |db: &mut PgConnection| {
        Ok(image_jobs::submit(db, &caller.scope().account_id, job, &work).await?)
    };
    request.record_once(Receipt::of(name, Some(job)), record).await
}

/// Responds with the outcome of the image's job, or with the job itself if the client will not wait.
async fn respond<T>(request: &Mutation<T>, receipt: Receipt, name: &ImageName) -> Result<Response> {
    let caller = &request.caller;
    caller.api.image_job_submitted.notify_one();

    // An idempotency key stored by an older version has an image but no job.
    if receipt.job_id.is_none() {
        let created = async { Ok((StatusCode::CREATED, read(caller, name).await?)) };
        return Ok(request.respond(&receipt, created).await);
    }
    Ok(request.respond_with_outcome(&receipt, WAIT_LIMIT).await)
}

/// Pull an image from a registry
#[utoipa::path(post, path = "/v1/images", tag = "Images", request_body = Pull, responses((status = 201, body = Data<Image>)))]
async fn pull_image(request: Mutation<Pull>) -> Result<Response> {
    request.caller.require_account_scope("changes images")?;
    let Pull { name, reference, username, password, plain_http } = &request.body;
    // A mistyped reference can hold a password, so it is refused before it is stored.
    reference.parse::<berm_images::Reference>().map_err(crate::image_files::refusal)?;
    let source =
        ImageSource::Registry { reference: reference.clone(), plain_http: plain_http.unwrap_or_default() };
    let receipt =
        record(&request, &JobId::random(), name, source, username.as_ref().zip(password.as_ref())).await?;
    respond(&request, receipt, name).await
}

/// Import an OCI archive, the output of `docker save` or a root tarball
#[utoipa::path(
    put, path = "/v1/images/{name}", tag = "Images",
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 201, body = Data<Image>))
)]
async fn import_image(
    Id(name): Id<String>,
    upload: Upload,
    _: Query<NoFields>,
    body: Body,
) -> Result<Response> {
    let account = upload.caller.require_account_scope("changes images")?;
    let name: ImageName =
        name.parse().map_err(|error| Failure::invalid(format!("`name` is not valid: {error}.")))?;
    let limit = upload.caller.api.settings.images.image_limit_mib << 20;
    let mut reader = BodyReader::new(&upload.parts.headers, body, limit, Code::PayloadTooLarge)?;
    let job = JobId::random();
    let archive = scratch::store(&upload.caller.api, account, job.as_str(), &mut reader, None).await?;
    let request = upload.with_body((), reader.digest());
    let recorded = record(&request, &job, &name, ImageSource::Upload, None).await;
    if crate::jobs::respond::is_upload_unused(&job, &recorded) {
        scratch_files::give_up(&request.caller.api.pool, &archive.id).await?;
    }
    respond(&request, recorded?, &name).await
}

/// List images
#[utoipa::path(get, path = "/v1/images", tag = "Images", params(NameSearch), responses((status = 200, body = List<Image>)))]
async fn list_images(caller: Caller, Query(query): Query<NameSearch>) -> Result<Json<List<Image>>> {
    let account = Some(&caller.scope().account_id);
    let window = query.paging().window();
    Ok(reply::list(images::list(&caller.api.pool, account, query.search.as_deref(), window).await?))
}

/// Read an image
#[utoipa::path(
    get, path = "/v1/images/{name}", tag = "Images",
    responses((status = 200, body = Data<Image>))
)]
async fn get_image(caller: Caller, Id(name): Id<ImageName>, _: Query<NoFields>) -> Result<Json<Data<Image>>> {
    read(&caller, &name).await
}

/// Delete an image's name. Existing sandboxes keep the image
#[utoipa::path(
    delete, path = "/v1/images/{name}", tag = "Images",
    responses((status = 200, body = Data<Deleted>))
)]
async fn delete_image(Id(name): Id<ImageName>, request: Mutation) -> Result<Response> {
    let caller = &request.caller;
    let account = caller.require_account_scope("changes images")?;
    let record = async |db: &mut PgConnection| {
        if !images::delete(db, Some(account), &name).await? {
            images::get(db, account, &name).await?;
            caller.require_operator("deletes a shared image")?;
            images::delete(db, None, &name).await?;
        }
        Ok(())
    };
    let receipt = request.record_once(Receipt::of(&name, None), record).await?;
    Ok(request.respond_deleted(&receipt).await)
}
