//! Reads a request's path and query.

use std::str::FromStr;
use std::time::Duration;

use axum::extract::{FromRequestParts, MatchedPath};
use axum::http::request::Parts;
use berm_core::db::page::Window;
use berm_types::failure::{Code, Failure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::auth::Caller;
use super::check::{self, Check, Checked};
use super::parse_errors::named;
use super::reply::{Error, Result};
use crate::state::Api;

/// The route's first or second parameter, decoded once. A wildcard takes the rest of the path.
pub fn parameter(parts: &Parts, position: usize) -> Vec<u8> {
    let route = parts.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let found = route.split('/').enumerate().filter(|(_, segment)| segment.starts_with('{')).nth(position);
    let raw = found.and_then(|(index, name)| {
        parts.uri.path().splitn(index + if name.starts_with("{*") { 1 } else { 2 }, '/').nth(index)
    });
    percent_encoding::percent_decode_str(raw.unwrap_or_default()).collect()
}

fn text_parameter(parts: &Parts, position: usize) -> String {
    String::from_utf8_lossy(&parameter(parts, position)).replace('\0', "\u{fffd}")
}

/// The parameter that follows `{id}`.
pub struct Item(pub String);

impl FromRequestParts<Api> for Item {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self> {
        Ok(Self(text_parameter(parts, 1)))
    }
}

/// The `{id}` of the path. One that is malformed names nothing, like any other unknown id.
pub struct Id<T>(pub T);

impl<T: FromStr<Err: ToString + Send> + Send> FromRequestParts<Api> for Id<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        match text_parameter(parts, 0).parse() {
            Ok(id) => Ok(Self(id)),
            Err(error) => {
                Caller::from_request_parts(parts, api).await?;
                Err(Failure::new(Code::NotFound, format!("No such resource: {}.", T::Err::to_string(&error)))
                    .into())
            }
        }
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned + Check> FromRequestParts<Api> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self> {
        let pairs = url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        // A path's NUL has an error code of its own.
        for (field, value) in pairs.filter(|(field, _)| field != "path") {
            check::require(!value.contains('\0'), &field, "must not hold a NUL character")?;
        }
        let given = pairs.filter(|(_, value)| !value.is_empty());
        let given = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let query: T =
            serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(given.as_bytes()))
                .map_err(named)?;
        query.check()?;
        Ok(Self(query))
    }
}

/// A query or a body with no fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

impl Check for Nothing {}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    #[param(minimum = 1, maximum = 100, default = 50)]
    pub limit: Option<i64>,
    /// The cursor that the previous page gave.
    pub cursor: Option<String>,
}

impl Paging {
    fn before(&self) -> Option<i64> {
        self.cursor.as_deref().map_or(Some(i64::MAX), |cursor| cursor.parse().ok())
    }

    pub fn window(&self) -> Window {
        Window { before: self.before().unwrap_or(0), limit: self.limit.unwrap_or(50) as u32 }
    }
}

impl Check for Paging {
    fn check(&self) -> Checked {
        check::within("limit", self.limit, 1..=100)?;
        check::require(self.before().is_some(), "cursor", "is not one that a list has given")
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Seconds to wait for the end. The answer comes as soon as it has.
    #[param(minimum = 0, maximum = 60)]
    wait: Option<i64>,
}

impl Wait {
    pub fn limit(&self) -> Duration {
        Duration::from_secs(self.wait.unwrap_or(0).unsigned_abs())
    }
}

impl Check for Wait {
    fn check(&self) -> Checked {
        check::within("wait", self.wait, 0..=60)
    }
}
