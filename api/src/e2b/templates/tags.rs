//! A template's tags, each of which is one more name for a built image.

use axum::Json;
use axum::http::StatusCode;
use berm_core::builds::{self, templates};
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::images;
use berm_types::failure::Failure;
use berm_types::images::ImageName;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::building::TAG_LIMIT;
use super::{image_name_of, new_image_name, not_found, require_image, tag_of};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Query};
use crate::http::reply::Result;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TagChange {
    /// The template, with or without a tag.
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

impl Check for TagChange {
    fn check(&self) -> Checked {
        check::require(
            (1..=TAG_LIMIT).contains(&self.tags.len()),
            "tags",
            format!("must have 1 to {TAG_LIMIT} entries"),
        )?;
        self.names().map(drop)
    }
}

impl TagChange {
    fn names(&self) -> Result<Vec<ImageName>, Failure> {
        let template = new_image_name(&self.target)?;
        // A tag may come with its template's name before it.
        let name = |tag: &String| {
            new_image_name(&format!(
                "{}:{}",
                template.without_tag(),
                tag.rsplit(':').next().unwrap_or_default()
            ))
        };
        self.tags.iter().map(name).collect()
    }
}

pub async fn assign(request: Mutation<TagChange>) -> Result<(StatusCode, Json<Value>)> {
    let Mutation { caller, body, .. } = &request;
    let account = caller.require_account_scope("tags templates")?;
    let names = body.names()?;
    let image = require_image(&mut *caller.db().await?, caller, &body.target).await?.image;
    let built =
        image.built.as_ref().ok_or(Failure::invalid("Only a template that was built can get tags."))?;
    let record = async |db: &mut PgConnection| {
        for name in &names {
            images::record(db, Some(account), name, &image).await?;
        }
        Ok(())
    };
    let receipt = request.record_once(Receipt::of(&built.build, None), record).await?;
    let build = builds::get(&mut *caller.db().await?, account, &receipt.resource()?).await?;
    Ok((
        StatusCode::CREATED,
        Json(json!({ "buildID": build.uuid, "tags": Vec::from_iter(names.iter().map(tag_of)) })),
    ))
}

/// A tag that the template does not have is no error.
pub async fn remove(request: Mutation<TagChange>) -> Result<StatusCode> {
    let Mutation { caller, body, .. } = &request;
    let account = caller.require_account_scope("tags templates")?;
    let record = async |db: &mut PgConnection| {
        if templates::tags(db, account, new_image_name(&body.target)?.without_tag()).await?.is_empty() {
            return Err(not_found(&body.target).into());
        }
        for name in body.names()? {
            images::delete(db, Some(account), &name).await?;
        }
        Ok(())
    };
    request.record_once(Receipt::of(&body.target, None), record).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list(caller: Caller, Id(template): Id<String>, _: Query<NoFields>) -> Result<Json<Vec<Value>>> {
    let tags =
        templates::tags(&mut *caller.db().await?, &caller.scope().account_id, &image_name_of(&template))
            .await?;
    if tags.is_empty() {
        return Err(not_found(&template).into());
    }
    let describe = |tag: &templates::Tag| json!({ "tag": tag_of(&tag.name), "buildID": tag.build_uuid, "createdAt": tag.created_at });
    Ok(Json(tags.iter().map(describe).collect()))
}
