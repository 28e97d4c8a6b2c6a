//! E2B's templates. A template is an image, its id is its name, and its tags are the images `name:tag`.

mod building;
mod files;
mod listing;
mod tags;

use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use berm_core::builds::templates;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::images;
use berm_types::failure::{Code, Failure};
use berm_types::images::ImageName;
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::creation::BASE_TEMPLATE;
use super::forks::{self, without_default_tag};
use crate::http::auth::Caller;
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Query};
use crate::http::reply::Result;
use crate::specs::{self, NamedImage};
use crate::state::Api;

const DEFAULT_TAG: &str = "default";
const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

pub fn routes() -> Router<Api> {
    Router::new()
        .route("/v3/templates", post(building::create))
        .route("/v2/templates/{id}/builds/{build}", post(building::start))
        .route("/templates/{id}/builds/{build}/status", get(building::status))
        .route("/templates/{id}/files/{hash}", get(files::locate).put(files::upload))
        .route("/templates", get(listing::list))
        .route("/v2/templates", get(listing::list))
        .route("/v2/templates/{id}", get(listing::describe))
        .route("/templates/{id}/builds", get(listing::list_builds))
        .route("/templates/{id}", axum::routing::delete(delete))
        .route("/templates/aliases/{name}", get(find_alias))
        .route("/templates/tags", post(tags::assign).delete(tags::remove))
        .route("/templates/{id}/tags", get(tags::list))
}

/// E2B ignores the case of a name.
fn image_name_of(template: &str) -> String {
    match without_default_tag(&template.trim().to_lowercase()) {
        BASE_TEMPLATE => ImageName::DEFAULT.into(),
        name => name.into(),
    }
}

/// Like [`image_name_of`], for a name that is about to be given to an image.
fn new_image_name(template: &str) -> Result<ImageName, Failure> {
    let invalid = |rule| Failure::invalid(format!("'{template:.200}' is no name for a template: {rule}."));
    let name: ImageName = image_name_of(template).parse().map_err(invalid)?;
    if matches!(name.without_tag(), ImageName::DEFAULT | BASE_TEMPLATE) {
        return Err(invalid("it stands for the default image"));
    }
    Ok(name)
}

fn tag_of(name: &ImageName) -> &str {
    name.tag().unwrap_or(DEFAULT_TAG)
}

fn not_found(template: &str) -> Failure {
    Failure::new(Code::NotFound, format!("The template '{template:.200}' was not found."))
}

pub async fn require_image(db: &mut PgConnection, caller: &Caller, template: &str) -> Result<NamedImage> {
    let account = &caller.scope().account_id;
    let name = image_name_of(template);
    if name == ImageName::DEFAULT {
        return Ok(specs::find_image(db, account, None).await?);
    }
    if let Some(image) = images::resolve(db, account, &name).await? {
        return Ok(NamedImage { name, image });
    }
    let advice = match name.split_once(':') {
        // Programs search the message for `does not exist`, to tell that a build has yet to finish.
        Some((name, tag)) => format!("The tag '{tag}' does not exist for template '{name}'."),
        None if name == INTERPRETER_TEMPLATE => format!("Build it once with `berm image build {name}`."),
        None => "Use `base`, an image or a snapshot.".into(),
    };
    Err(Failure::new(Code::NotFound, format!("{} {advice}", not_found(template))).into())
}

/// A template exists once it has an image. A name without a tag also finds a template that has only other tags.
async fn find_alias(caller: Caller, Id(alias): Id<String>, _: Query<NoFields>) -> Result<Json<Value>> {
    let name = image_name_of(&alias);
    let template = name.split(':').next().unwrap_or_default();
    let tags = templates::tags(&mut *caller.db().await?, &caller.scope().account_id, template).await?;
    let found =
        tags.iter().find(|tag| !alias.contains(':') || tag.name.as_str() == name).ok_or(not_found(&alias))?;
    Ok(Json(json!({ "templateID": template, "public": found.is_shared })))
}

/// To E2B a snapshot is a template, so this deletes either.
async fn delete(Id(id): Id<String>, request: Mutation) -> Result<StatusCode> {
    let caller = &request.caller;
    if forks::find_snapshot(caller, &id).await?.is_some() {
        forks::delete_snapshots(&request, &id).await?;
        return Ok(StatusCode::NO_CONTENT);
    }
    let delete_template = async |db: &mut PgConnection| {
        let account = caller.require_account_scope("deletes templates")?;
        if templates::delete(db, account, &image_name_of(&id)).await? {
            Ok(())
        } else {
            Err(not_found(&id).into())
        }
    };
    request.record_once(Receipt::of(&id, None), delete_template).await?;
    Ok(StatusCode::NO_CONTENT)
}
