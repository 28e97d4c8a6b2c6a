//! Apps: Git workspaces in `/app`.

pub mod commands;
pub mod commits;
pub mod deployments;
pub mod logs;
pub mod secrets;
pub mod servers;
pub mod templates;

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use self::deployments::Deployment;
use crate::accounts::Scope;
use crate::db::page::{Page, Window};
use crate::engine::events::Reason;
use crate::engine::sandboxes::{self, SandboxError, Spec};
use crate::failure::{Code, Failure};
use crate::id::{AccountId, AppId, random_text};

names! {
    /// The states that an App's sandbox has. It never pauses.
    SandboxStatus { Stopped, Starting, Running, Stopping, Failed }
}

#[derive(Debug, Serialize, Deserialize, FromRow, ToSchema)]
pub struct App {
    pub id: AppId,
    #[serde(skip)]
    pub seq: i64,
    pub name: String,
    pub slug: String,
    /// Where its production is.
    #[sqlx(skip)]
    pub url: String,
    pub template: String,
    pub sandbox_status: SandboxStatus,
    #[sqlx(json(nullable))]
    pub sandbox_error: Option<SandboxError>,
    /// The live deployment.
    #[sqlx(json(nullable))]
    pub production: Option<Deployment>,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

macro_rules! select_apps {
    ($($rest:expr),+) => {
        concat!(
            "SELECT a.id, a.seq, a.name, a.slug, a.template, a.created_at, a.updated_at,
                s.state AS sandbox_status, s.error AS sandbox_error,
                (SELECT to_jsonb(d) FROM deployments d WHERE d.app_id = a.id AND status = 'live') AS production
             FROM apps a JOIN sandboxes s ON s.id = a.sandbox_id ",
            $($rest),+
        )
    };
}

pub struct NewApp<'a> {
    pub id: &'a AppId,
    pub name: &'a str,
    /// Without one, a free slug is made from the name.
    pub slug: Option<&'a str>,
    pub template: &'a str,
    pub is_reserved: &'a (dyn Fn(&str) -> bool + Sync),
}

pub async fn create(db: &mut PgConnection, account: &AccountId, app: NewApp<'_>, spec: &Spec) -> Result<()> {
    let sandbox = sandboxes::create(db, account, app.id.as_str(), spec, Reason::Request).await?;
    let stem = slug_from(app.name);
    let mut candidates = match app.slug {
        Some(slug) => vec![slug.to_owned()],
        None => vec![stem.clone(), format!("{stem}-{}", random_text(10).to_lowercase())],
    };
    candidates.retain(|slug| !(app.is_reserved)(slug));
    for slug in &candidates {
        let inserted = sqlx::query(
            "INSERT INTO apps (id, account_id, sandbox_id, name, slug, template) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (slug) DO NOTHING",
        )
        .bind(app.id)
        .bind(account)
        .bind(&sandbox.id)
        .bind(app.name)
        .bind(slug)
        .bind(app.template)
        .execute(&mut *db)
        .await?;
        if inserted.rows_affected() == 1 {
            return Ok(());
        }
    }
    bail!(taken(app.slug.unwrap_or(&stem)))
}

pub fn taken(slug: &str) -> Failure {
    Failure::new(Code::SlugUnavailable, format!("The slug `{slug}` is taken."))
}

pub async fn change(db: &mut PgConnection, id: &AppId, name: Option<&str>, slug: Option<&str>) -> Result<()> {
    let update = "UPDATE apps SET name = coalesce($2, name), slug = coalesce($3, slug), updated_at = now() WHERE id = $1";
    match sqlx::query(update).bind(id).bind(name).bind(slug).execute(db).await {
        Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {
            bail!(taken(slug.unwrap_or_default()))
        }
        result => Ok(result.map(drop)?),
    }
}

/// A slug is a label of a host name.
pub fn is_slug(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !text.starts_with('-')
        && !text.ends_with('-')
}

fn slug_from(name: &str) -> String {
    let words: Vec<_> =
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut slug = words.join("-").to_lowercase();
    slug.truncate(40);
    if slug.is_empty() { "app".into() } else { slug.trim_end_matches('-').into() }
}

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &AppId) -> Result<App> {
    let select = sqlx::query_as(select_apps!("WHERE a.id = $1 AND", in_scope!(2, 3))).bind(id);
    let app = select.bind(&scope.account_id).bind(&scope.within).fetch_optional(db).await?;
    Ok(app.ok_or(Failure::not_found("App"))?)
}

pub async fn list(pool: &PgPool, scope: &Scope, name: Option<&str>, window: Window) -> Result<Page<App>> {
    let select = select_apps!(
        "WHERE a.seq < $1 AND a.account_id = $3 AND",
        in_scope!(3, 4),
        "AND ($5::text IS NULL OR $5 IN (name, slug)) ORDER BY a.seq DESC LIMIT $2"
    );
    let rows =
        window.query(select).bind(&scope.account_id).bind(&scope.within).bind(name).fetch_all(pool).await?;
    Ok(window.page(rows, |app: &App| app.seq))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_slug_keeps_the_words_of_the_name() {
        assert_eq!(slug_from("  My first App! "), "my-first-app");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_name_makes_a_slug_with_room_for_a_suffix(name in "(\\PC|[a-z -]){0,100}") {
            let slug = slug_from(&name);
            prop_assert!(is_slug(&slug) && is_slug(&(slug + "-0123456789")));
        }
    }
}
