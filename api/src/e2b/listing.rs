//! Reading sandboxes and their metrics.

use axum::Json;
use axum::response::Response;
use berm_core::engine::usage_samples;
use berm_core::environments::e2b::{self, Filter, Metadata};
use berm_types::environments::UsageSample;
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{find, views};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::Result;

const PAGE_LIMIT: i64 = 100;

/// E2B's clients may ask for any page size, and get at most [`PAGE_LIMIT`].
pub fn paging(limit: Option<i64>, next_token: &Option<String>) -> Paging {
    Paging { limit: Some(limit.unwrap_or(PAGE_LIMIT).min(PAGE_LIMIT)), cursor: next_token.clone() }
}

pub fn check_paging(limit: Option<i64>, next_token: &Option<String>) -> Checked {
    let is_known_token = paging(None, next_token).check().is_ok();
    check::require(is_known_token, "nextToken", "is not one that a list has given")?;
    paging(limit, next_token).check()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ListQuery {
    metadata: Option<String>,
    /// Each value can be a list, such as `running,paused`.
    #[serde(default)]
    state: Vec<String>,
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
    order: Option<Order>,
    limit: Option<i64>,
    next_token: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

impl ListQuery {
    fn states(&self) -> impl Iterator<Item = &str> {
        self.state.iter().flat_map(|list| list.split(','))
    }

    /// `None` if the query takes both states.
    fn wants_paused(&self) -> Option<bool> {
        let [running, paused] =
            ["running", "paused"].map(|wanted| self.states().any(|state| state == wanted));
        (running != paused).then_some(paused)
    }

    fn metadata(&self) -> Metadata {
        parse_metadata(self.metadata.as_deref().unwrap_or_default())
    }
}

impl Check for ListQuery {
    fn check(&self) -> Checked {
        let are_known = self.states().all(|state| matches!(state, "running" | "paused"));
        check::require(are_known, "state", "must be `running`, `paused` or both")?;
        let has_nul = self.metadata().iter().any(|(key, value)| key.contains('\0') || value.contains('\0'));
        check::require(!has_nul, "metadata", "must not hold a NUL character")?;
        check_paging(self.limit, &self.next_token)
    }
}

/// The SDKs percent-encode each key and value, and then encode the pairs as a form.
fn parse_metadata(form: &str) -> Metadata {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    url::form_urlencoded::parse(form.as_bytes()).map(|(key, value)| (decode(&key), decode(&value))).collect()
}

pub async fn list(caller: Caller, Query(query): Query<ListQuery>) -> Result<Response> {
    let filter = Filter {
        metadata: query.metadata(),
        is_paused: query.wants_paused(),
        template_id: query.template.as_deref(),
        started_since: query.started_after,
        is_oldest_first: query.order == Some(Order::Asc),
    };
    let window = paging(query.limit, &query.next_token).window();
    let page = e2b::list(&caller.api.pool, caller.scope(), filter, window).await?;
    Ok(views::page(page.map(|sandbox| views::summary(&caller.api, &sandbox))))
}

pub async fn describe(caller: Caller, Id(id): Id<String>, _: Query<NoFields>) -> Result<Json<Value>> {
    Ok(Json(views::detail(&caller.api, &find(&caller, &id).await?)))
}

/// In Unix seconds.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

impl Check for Period {}

pub async fn metrics(
    caller: Caller,
    Id(id): Id<String>,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Value>>> {
    let sandbox = find(&caller, &id).await?;
    let first = period.start.unwrap_or(0);
    let last = period.end.unwrap_or(i64::MAX);
    let samples = usage_samples::between(&caller.api.pool, &sandbox.sandbox_id, first, last).await?;
    let describe = |sample: UsageSample| {
        json!({
            "timestamp": sample.at,
            "timestampUnix": sample.at.timestamp(),
            "cpuCount": sandbox.cpus,
            "cpuUsedPct": sample.cpu_percent,
            "memUsed": sample.memory_bytes,
            "memCache": sample.cache_bytes,
            "memTotal": i64::from(sandbox.memory_mib) << 20,
            "diskUsed": sample.disk_bytes,
            "diskTotal": i64::from(sandbox.disk_mib) << 20,
        })
    };
    Ok(Json(samples.into_iter().map(describe).collect()))
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn metadata_survives_the_sdks_encoding(metadata in prop::collection::btree_map("[a %+&=é]{1,5}", "[a25 %+&=é]{0,5}", 0..4)) {
            let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
            let pairs = metadata.iter().map(|(key, value)| (encode(key), encode(value)));
            let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
            prop_assert_eq!(&parse_metadata(&form), &metadata);
        }
    }
}
