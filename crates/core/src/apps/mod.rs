//! Apps: Git workspaces in `/app`, with previews and deployments.

pub mod commits;
pub mod data;
pub mod deployments;
pub mod logs;
pub mod secrets;
pub mod servers;
pub mod templates;

use anyhow::{Result, bail};
use berm_types::apps::{App, Deployment, SandboxStatus};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, AppId, random_text};
use sqlx::{PgConnection, PgPool};

use crate::accounts::tokens;
use crate::db::page::{Page, Window};
use crate::engine::sandboxes::{self, Sandbox, Spec};
use crate::engine::scope::Scope;

/// A query for the Apps `a`, with their sandboxes `s`, that meet a condition. Only the API knows an App's URL.
macro_rules! select_apps {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            App,
            r#"SELECT a.id, a.seq, a.name, a.slug, '' AS "url!", a.template, a.created_at, a.updated_at,
                s.image_name AS image,
                s.state AS "sandbox_status: SandboxStatus", s.error AS sandbox_error,
                (SELECT to_jsonb(d) FROM deployments d WHERE d.app_id = a.id AND status = 'live') AS "production: Deployment"
            FROM apps a JOIN sandboxes s ON s.id = a.sandbox_id WHERE "# + $condition,
            $($argument),+
        )
    };
}

pub struct NewApp<'a> {
    pub id: &'a AppId,
    pub name: &'a str,
    /// With `None`, an unused slug is derived from the name.
    pub slug: Option<&'a str>,
    pub template: &'a str,
    pub is_reserved: &'a (dyn Fn(&str) -> bool + Sync),
}

pub async fn create(
    db: &mut PgConnection,
    account: &AccountId,
    app: NewApp<'_>,
    spec: &Spec,
) -> Result<Sandbox> {
    let sandbox = sandboxes::create(db, account, app.id.as_str(), spec, Reason::Request).await?;
    let stem = slug_from(app.name);
    let mut candidates = match app.slug {
        Some(slug) => vec![slug.to_owned()],
        None => vec![stem.clone(), format!("{stem}-{}", random_text(10).to_lowercase())],
    };
    candidates.retain(|slug| !(app.is_reserved)(slug));
    for slug in &candidates {
        let inserted = sqlx::query!(
            "INSERT INTO apps (id, account_id, sandbox_id, name, slug, template) VALUES ($1, $2, $3, $4, $5, $6)
            ON CONFLICT (slug) DO NOTHING",
            app.id.as_str(), account.as_str(), sandbox.id.as_str(), app.name, slug, app.template
        ).execute(&mut *db).await?;
        if inserted.rows_affected() == 1 {
            return Ok(sandbox);
        }
    }
    bail!(taken(app.slug.unwrap_or(&stem)))
}

/// The failure for a slug that is in use or reserved.
pub fn taken(slug: &str) -> Failure {
    Failure::new(Code::SlugUnavailable, format!("The slug `{slug}` is taken."))
}

pub async fn change(db: &mut PgConnection, id: &AppId, name: Option<&str>, slug: Option<&str>) -> Result<()> {
    let update = sqlx::query!(
        "UPDATE apps SET name = coalesce($2, name), slug = coalesce($3, slug), updated_at = now() WHERE id = $1",
        id.as_str(),
        name,
        slug
    );
    match update.execute(db).await {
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
    let query = select_apps!(
        "a.id = $1 AND in_scope(s, $2, $3)",
        id.as_str(),
        scope.account_id.as_str(),
        scope.within
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("App"))?)
}

/// `name` also matches a slug.
pub struct Filter<'a> {
    /// The whole name or slug.
    pub name: Option<&'a str>,
    /// A part of either.
    pub search: Option<&'a str>,
}

pub async fn list(pool: &PgPool, scope: &Scope, filter: Filter<'_>, window: Window) -> Result<Page<App>> {
    let query = select_apps!(
        "a.account_id = $1 AND in_scope(s, $1, $2) AND ($3::text IS NULL OR $3 IN (name, slug))
            AND ($6::text IS NULL OR strpos(lower(name || ' ' || slug), lower($6)) > 0)
            AND a.seq < $4 ORDER BY a.seq DESC LIMIT $5",
        scope.account_id.as_str(),
        scope.within,
        filter.name,
        window.before,
        window.rows_to_fetch(),
        filter.search
    );
    Ok(window.page(query.fetch_all(pool).await?, |app| app.seq))
}

/// Also deletes its commits, deployments, logs and Secrets, and revokes its tokens.
pub(crate) async fn delete(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!("DELETE FROM apps WHERE sandbox_id = $1", sandbox.id.as_str()).execute(&mut *db).await?;
    tokens::revoke_confined_to(db, &sandbox.owner_id).await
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
