//! Images belong to the whole installation. Any token can read them, and only an operator's can change them.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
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
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::openapi::Binary;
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
    Ok(reply::data(images::get(&mut *caller.db().await?, name).await?))
}

/// Records the image's job. Responds with its outcome, or with the job itself if the client will not wait.
async fn submit<T>(
    request: &Mutation<T>,
    job: &JobId,
    name: ImageName,
    source: ImageSource,
) -> Result<Response> {
    let caller = &request.caller;
    let is_upload = matches!(source, ImageSource::Upload);
    let work = ImageWork { name, source, token: caller.token.id.clone() };
    let record = async |db: &mut PgConnection| {
        Ok(image_jobs::submit(db, &caller.scope().account_id, job, &work).await?)
    };
    let receipt = request.record_once(Receipt::of(&work.name, Some(job)), record).await;
    if is_upload {
        request.delete_upload_if_unused(job, &receipt).await;
    }
    let receipt = receipt?;
    caller.api.image_job_submitted.notify_one();

    // An idempotency key stored by an older version has an image but no job.
    if receipt.job_id.is_none() {
        let created = async { Ok((StatusCode::CREATED, read(caller, &work.name).await?)) };
        return Ok(request.respond(&receipt, created).await);
    }
    Ok(request.respond_with_outcome(&receipt, WAIT_LIMIT).await)
}

/// Pull an image from a registry
#[utoipa::path(post, path = "/v1/images", tag = "Images", request_body = Pull, responses((status = 201, body = Data<Image>)))]
async fn pull_image(request: Mutation<Pull>) -> Result<Response> {
    request.caller.require_operator("changes images")?;
    let Pull { name, reference, username, password, plain_http } = &request.body;
    let job = JobId::random();
    let login = username.as_ref().zip(password.as_ref());
    let source = ImageSource::Registry {
        reference: reference.clone(),
        plain_http: plain_http.unwrap_or_default(),
        sealed_login: login.map(|login| request.caller.api.key.seal(job.as_str(), &login)).transpose()?,
    };
    submit(&request, &job, name.clone(), source).await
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
    upload.caller.require_operator("changes images")?;
    let name: ImageName =
        name.parse().map_err(|error| Failure::invalid(format!("`name` is not valid: {error}.")))?;
    let limit = upload.caller.api.settings.images.image_limit_mib << 20;
    let mut reader = BodyReader::new(&upload.parts.headers, body, limit, Code::PayloadTooLarge)?;
    let job = JobId::random();
    crate::files::write::store(&upload, &job, &mut reader).await?;
    submit(&upload.with_body((), reader.digest()), &job, name, ImageSource::Upload).await
}

/// List images
#[utoipa::path(get, path = "/v1/images", tag = "Images", params(Paging), responses((status = 200, body = List<Image>)))]
async fn list_images(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<List<Image>>> {
    Ok(reply::list(images::list(&caller.api.pool, paging.window()).await?))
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
    request.caller.require_operator("changes images")?;
    let record = async |db: &mut PgConnection| Ok(images::delete(db, &name).await?);
    let receipt = request.record_once(Receipt::of(&name, None), record).await?;
    Ok(request.respond_deleted(&receipt).await)
}
