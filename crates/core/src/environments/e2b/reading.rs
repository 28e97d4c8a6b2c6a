//! E2B sandboxes as the API reads them.

use anyhow::Result;
use berm_types::environments::{Labels, NetworkPolicy};
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, EnvironmentId, JobId, SandboxId};
use chrono::{DateTime, Utc};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use super::{Metadata, OnTimeout};
use crate::db::page::{Page, Window};
use crate::engine::sandboxes::State;
use crate::engine::scope::Scope;
use crate::environments::address_rules::AddressRules;

/// See [`super::Settings`] for the fields that a client chooses.
pub struct E2bSandbox {
    /// The E2B id.
    pub id: String,
    pub seq: i64,
    pub environment_id: EnvironmentId,
    pub sandbox_id: SandboxId,
    pub account_id: AccountId,
    pub template_id: String,
    pub metadata: Json<Metadata>,
    pub labels: Json<Labels>,
    pub default_user: Option<String>,
    /// The image's `WORKDIR`.
    pub default_cwd: Option<String>,
    /// The ports of the image's `EXPOSE`.
    pub exposed_ports: Option<Json<Vec<u16>>>,
    pub network_policy: NetworkPolicy,
    pub address_rules: Json<AddressRules>,
    pub is_public: bool,
    pub host_mask: Option<String>,
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
    pub timeout_seconds: i32,
    pub retention_seconds: Option<i64>,
    /// When the sandbox was created or last resumed.
    pub started_at: DateTime<Utc>,
    /// `None` while the sandbox counts as running.
    pub paused_at: Option<DateTime<Utc>>,
    /// When the timeout ends or, for a paused sandbox, the retention.
    pub ends_at: Option<DateTime<Utc>>,
    /// What the guest is doing. A sandbox that counts as running can be stopped, for example after a drain.
    pub guest_state: State,
    pub cpus: i32,
    pub memory_mib: i32,
    pub disk_mib: i32,
}

impl E2bSandbox {
    pub fn is_paused(&self) -> bool {
        self.paused_at.is_some()
    }
}

/// A query for the E2B sandboxes `b`, with their Environments `e` and sandboxes `s`, that meet a condition.
macro_rules! select_e2b_sandboxes {
    ($condition:literal, $($argument:tt)+) => {
        sqlx::query_as!(
            E2bSandbox,
            r#"SELECT e.host_id AS id, e.seq, b.environment_id, s.id AS sandbox_id, s.account_id, b.template_id,
                b.metadata, e.labels, e.default_user, e.network_policy, e.address_rules, b.is_public, b.host_mask,
                b.on_timeout, b.auto_resume, b.timeout_seconds, b.retention_seconds, b.started_at, b.paused_at,
                b.ends_at, s.state AS guest_state, s.cpus, s.memory_mib, s.disk_mib,
                e.image_config ->> 'workdir' AS default_cwd, e.image_config -> 'exposedPorts' AS "exposed_ports: Json<Vec<u16>>"
            FROM e2b_sandboxes b JOIN environments e ON e.id = b.environment_id JOIN sandboxes s ON s.id = e.sandbox_id
            WHERE "# + $condition,
            $($argument)+
        )
    };
}

pub async fn find(db: &mut PgConnection, scope: &Scope, id: &str) -> Result<E2bSandbox> {
    let query = select_e2b_sandboxes!(
        "e.host_id = $1 AND in_scope(s, $2, $3)",
        id,
        scope.account_id.as_str(),
        scope.within
    );
    let not_found = || Failure::new(Code::NotFound, format!("The sandbox {id} was not found."));
    Ok(query.fetch_optional(db).await?.ok_or_else(not_found)?)
}

/// For a request without an API token. The caller must check that the request may reach the sandbox.
pub async fn find_in_any_account(db: &mut PgConnection, id: &str) -> Result<Option<E2bSandbox>> {
    Ok(select_e2b_sandboxes!("e.host_id = $1", id).fetch_optional(db).await?)
}

/// The sandboxes that a job has made and that still exist, oldest first.
pub async fn made_by(db: &mut PgConnection, job: &JobId) -> Result<Vec<E2bSandbox>> {
    Ok(select_e2b_sandboxes!("b.job_id = $1 ORDER BY e.seq", job.as_str()).fetch_all(db).await?)
}

pub struct Filter<'a> {
    /// All of these entries must match.
    pub metadata: Metadata,
    pub is_paused: Option<bool>,
    pub template_id: Option<&'a str>,
    /// The earliest `started_at`.
    pub started_since: Option<DateTime<Utc>>,
    pub is_oldest_first: bool,
}

pub async fn list(
    pool: &PgPool,
    scope: &Scope,
    filter: Filter<'_>,
    window: Window,
) -> Result<Page<E2bSandbox>> {
    // A window pages downwards, so the oldest-first order pages through the negated `seq`.
    let sign: i64 = if filter.is_oldest_first { -1 } else { 1 };
    let query = select_e2b_sandboxes!(
        "e.account_id = $1 AND in_scope(s, $1, $2) AND b.metadata @> $3
            AND ($4::boolean IS NULL OR (b.paused_at IS NOT NULL) = $4)
            AND ($5::text IS NULL OR b.template_id = $5)
            AND ($6::timestamptz IS NULL OR b.started_at >= $6)
            AND e.seq * $7 < $8
        ORDER BY e.seq * $7 DESC LIMIT $9",
        scope.account_id.as_str(),
        scope.within,
        Json(filter.metadata) as _,
        filter.is_paused,
        filter.template_id,
        filter.started_since,
        sign,
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |sandbox| sandbox.seq * sign))
}
