//! Reading templates and their builds.

use axum::Json;
use axum::response::Response;
use berm_core::builds::templates::{self, Tag};
use berm_core::builds::{self, Filter, StoredBuild};
use berm_core::engine::sandboxes::Profile;
use berm_types::builds::BuildStatus;
use berm_types::environments::WantedResources;
use serde::Deserialize;
use serde_json::{Value, json};

use super::building::status_name;
use super::{image_name_of, not_found, tag_of};
use crate::e2b::listing::{check_paging, paging};
use crate::e2b::views;
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::input::{Id, NoFields, Query};
use crate::http::reply::Result;
use crate::specs;

const STATUSES: [BuildStatus; 6] = [
    BuildStatus::Waiting,
    BuildStatus::Queued,
    BuildStatus::Running,
    BuildStatus::Succeeded,
    BuildStatus::Failed,
    BuildStatus::Cancelled,
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TemplateQuery {
    /// The token names the account.
    #[serde(rename = "teamID")]
    _team: Option<String>,
    limit: Option<i64>,
    next_token: Option<String>,
}

impl Check for TemplateQuery {
    fn check(&self) -> Checked {
        check_paging(self.limit, &self.next_token)
    }
}

/// berm does not count a template's sandboxes, but the SDKs require the fields.
fn template_view(tag: &Tag) -> Value {
    let template = tag.name.without_tag();
    let size = WantedResources { cpus: tag.cpus, memory_mib: tag.memory_mib, disk_mib: tag.disk_mib };
    let size = specs::with_defaults(Profile::Environment, size);
    json!({
        "templateID": template,
        "names": [template],
        "aliases": [template],
        "public": tag.is_shared,
        "buildID": tag.build_uuid,
        "buildStatus": status_name(BuildStatus::Succeeded),
        "buildCount": tag.build_count,
        "cpuCount": size.cpus,
        "memoryMB": size.memory_mib,
        "diskSizeMB": size.disk_mib,
        "envdVersion": views::AGENT_VERSION,
        "createdAt": tag.created_at,
        "updatedAt": tag.created_at,
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
    })
}

pub async fn list(caller: Caller, Query(query): Query<TemplateQuery>) -> Result<Response> {
    let window = paging(query.limit, &query.next_token).window();
    let page = templates::list(&caller.api.pool, &caller.scope().account_id, window).await?;
    Ok(views::page(page.map(|tag| template_view(&tag))))
}

pub async fn describe(caller: Caller, Id(template): Id<String>, _: Query<NoFields>) -> Result<Json<Value>> {
    let account = &caller.scope().account_id;
    let name = image_name_of(&template);
    let mut db = caller.db().await?;
    let tags = templates::tags(&mut db, account, &name).await?;
    let first = tags.first().ok_or(not_found(&template))?;
    let mut view = views::merged(template_view(first), json!({ "isDefault": first.is_shared }));
    if first.name.tag().is_none() && first.cpus.is_some() {
        view["defaultBuild"] =
            build_view(builds::find_by_uuid(&mut db, account, &name, &first.build_uuid).await?);
    }
    Ok(Json(view))
}

fn build_view(StoredBuild { build, uuid, names, .. }: StoredBuild) -> Value {
    let mut view = json!({
        "buildID": uuid,
        "status": status_name(build.status),
        "tags": Vec::from_iter(names.iter().map(tag_of)),
        "cpuCount": build.resources.cpus,
        "memoryMB": build.resources.memory_mib,
        "diskSizeMB": build.resources.disk_mib,
        "envdVersion": views::AGENT_VERSION,
        "createdAt": build.created_at,
        "updatedAt": build.finished_at.or(build.started_at).unwrap_or(build.created_at),
    });
    if let Some(finished_at) = build.finished_at {
        view["finishedAt"] = json!(finished_at);
    }
    view
}

/// Each value of a filter can be a list, such as `ready,error`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct BuildQuery {
    #[serde(default)]
    statuses: Vec<String>,
    #[serde(default)]
    tags: Vec<String>,
    limit: Option<i64>,
    next_token: Option<String>,
}

fn items(lists: &[String]) -> impl Iterator<Item = &str> {
    lists.iter().flat_map(|list| list.split(','))
}

impl Check for BuildQuery {
    fn check(&self) -> Checked {
        let are_known = items(&self.statuses).all(|wanted| STATUSES.map(status_name).contains(&wanted));
        check::require(are_known, "statuses", "must be `waiting`, `building`, `ready` or `error`")?;
        check_paging(self.limit, &self.next_token)
    }
}

pub async fn list_builds(
    caller: Caller,
    Id(template): Id<String>,
    Query(query): Query<BuildQuery>,
) -> Result<Response> {
    let account = caller.require_account_scope("sees builds")?;
    let name = image_name_of(&template);
    let is_wanted =
        |status: &BuildStatus| items(&query.statuses).any(|wanted| wanted == status_name(*status));
    let filter = Filter {
        template: Some(&name),
        names: items(&query.tags).map(|tag| image_name_of(&format!("{name}:{tag}"))).collect(),
        statuses: STATUSES.into_iter().filter(is_wanted).collect(),
    };
    let window = paging(query.limit, &query.next_token).window();
    Ok(views::page(builds::list(&caller.api.pool, account, filter, window).await?.map(build_view)))
}
