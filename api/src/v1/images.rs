//! Images belong to the whole installation. Every token sees them, and an operator's changes them.

use std::io::{Seek, Write};

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::images::{self, Image, ImageName};
use berm_core::failure::{Code, Failure};
use berm_images::{Source, TooLarge};
use serde::Deserialize;
use sqlx::PgConnection;
use tempfile::NamedTempFile;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::body::Pieces;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::{Mutation, Upload};
use crate::http::input::{Id, Nothing, Paging, Query};
use crate::http::reply::{self, Data, List, Result};
use crate::openapi::Binary;
use crate::router::{Deleted, Routes};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(pull_image, list_images)).routes(routes!(
        get_image,
        import_image,
        delete_image
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Pull {
    name: ImageName,
    /// As `docker pull` takes it.
    #[schema(min_length = 1, max_length = 512)]
    reference: String,
    username: Option<String>,
    /// Used for this pull, and not kept.
    #[schema(write_only)]
    password: Option<String>,
    /// HTTP without TLS, which a registry on loopback always gets.
    plain_http: Option<bool>,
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

/// Makes and stores the image, unless the request's key shows that this was done. That can take longer
/// than a load balancer lets a connection be silent. So it goes on without its client, and a retry with
/// the same key waits for it.
async fn add<T: Send + Sync + 'static>(
    request: Mutation<T>,
    name: ImageName,
    make: impl Future<Output = anyhow::Result<NamedTempFile>> + Send + 'static,
) -> Result<Response> {
    let adding = tokio::spawn(async move {
        let (caller, receipt) = (&request.caller, Receipt::of(&name, None));
        let _turn = request.take_turn().await;
        if !request.is_replay().await? {
            let file = caller.revocation.guard(make).await?.map_err(refusal)?;
            let stored = images::upload(&caller.api.pool, &caller.api.store, file.path()).await?;
            let record = async |db: &mut PgConnection| Ok(images::record(db, &name, &stored).await?);
            request.once(receipt.clone(), record).await?;
        }
        Ok(request.answer(&receipt, async { Ok((StatusCode::CREATED, read(caller, &name).await?)) }).await)
    });
    adding.await?
}

fn refusal(error: anyhow::Error) -> Failure {
    let code = if error.is::<TooLarge>() { Code::PayloadTooLarge } else { Code::ImageRefused };
    Failure::new(code, format!("No image was made: {error:#}."))
}

/// Pull an image from a registry
#[utoipa::path(post, path = "/v1/images", tag = "Images", request_body = Pull, responses((status = 201, body = Data<Image>)))]
async fn pull_image(request: Mutation<Pull>) -> Result<Response> {
    request.caller.require_operator("changes images")?;
    let Pull { name, reference, username, password, plain_http } = &request.body;
    let source = Source {
        reference: reference.clone(),
        login: username.clone().zip(password.clone()),
        plain_http: plain_http.unwrap_or_default(),
    };
    let (name, limit) = (name.clone(), request.caller.api.settings.images);
    add(request, name, berm_images::pull(source, limit)).await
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
    _: Query<Nothing>,
    body: Body,
) -> Result<Response> {
    upload.caller.require_operator("changes images")?;
    let name: ImageName =
        name.parse().map_err(|error| Failure::invalid(format!("`name` is not valid: {error}.")))?;
    let (limit, mut archive) = (upload.caller.api.settings.images, tempfile::tempfile()?);
    let mut pieces =
        Pieces::new(&upload.parts.headers, body, limit.image_limit_mib << 20, Code::PayloadTooLarge)?;
    while let Some(piece) = pieces.next().await? {
        archive.write_all(&piece)?;
    }
    archive.rewind()?;
    let importing =
        async move { tokio::task::spawn_blocking(move || berm_images::import(archive, limit)).await? };
    add(upload.with_body((), pieces.digest()), name, importing).await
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
async fn get_image(caller: Caller, Id(name): Id<ImageName>, _: Query<Nothing>) -> Result<Json<Data<Image>>> {
    read(&caller, &name).await
}

/// Delete an image's name. Sandboxes that were made from it keep it
#[utoipa::path(
    delete, path = "/v1/images/{name}", tag = "Images",
    responses((status = 200, body = Data<Deleted>))
)]
async fn delete_image(Id(name): Id<ImageName>, request: Mutation) -> Result<Response> {
    request.caller.require_operator("changes images")?;
    let record = async |db: &mut PgConnection| Ok(images::delete(db, &name).await?);
    Ok(request.deleted(&request.once(Receipt::of(&name, None), record).await?).await)
}
