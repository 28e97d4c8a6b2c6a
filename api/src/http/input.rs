//! Reads a request's path and query.

use std::num::NonZeroU16;
use std::str::FromStr;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use berm_core::db::page::Window;
use berm_types::failure::{Code, Failure};
use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, Utc};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::auth::Caller;
use super::check::{self, Check, Checked};
use super::parse_errors::to_failure;
use super::path::text_parameter;
use super::reply::{Error, Result};
use crate::state::Api;

/// The parameter that follows `{id}`.
pub struct ItemId(pub String);

impl FromRequestParts<Api> for ItemId {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self> {
        Ok(Self(text_parameter(parts, 1)))
    }
}

/// The `{port}` that follows `{id}`.
pub struct Port(pub NonZeroU16);

impl FromRequestParts<Api> for Port {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self> {
        let port = text_parameter(parts, 1).parse();
        Ok(Self(port.map_err(|_| Failure::invalid("`port` must be from 1 to 65535."))?))
    }
}

/// The `{id}` of the path. A malformed id gets 404, like an unknown id.
pub struct Id<T>(pub T);

impl<T: FromStr<Err: ToString + Send> + Send> FromRequestParts<Api> for Id<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        match text_parameter(parts, 0).parse() {
            Ok(id) => Ok(Self(id)),
            Err(error) => {
                // Authenticate first, so that a request without a valid token gets 401.
                Caller::from_request_parts(parts, api).await?;
                Err(Failure::new(Code::NotFound, format!("No such resource: {}.", T::Err::to_string(&error)))
                    .into())
            }
        }
    }
}

/// A parsed and validated query string. A parameter with an empty value counts as absent.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned + Check> FromRequestParts<Api> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self> {
        let pairs = url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        // `path` is checked later, because a NUL in a file path has its own error code.
        for (field, value) in pairs.filter(|(field, _)| field != "path") {
            check::require(!value.contains('\0'), &field, "must not hold a NUL character")?;
        }
        let given = pairs.filter(|(_, value)| !value.is_empty());
        let given = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let query: T =
            serde_path_to_error::deserialize(serde_html_form::Deserializer::from_bytes(given.as_bytes()))
                .map_err(to_failure)?;
        query.check()?;
        Ok(Self(query))
    }
}

/// A query or a body with no fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoFields {}

impl Check for NoFields {}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    #[param(minimum = 1, maximum = 100, default = 50)]
    pub limit: Option<i64>,
    /// The cursor returned with the previous page.
    pub cursor: Option<String>,
}

impl Paging {
    /// The `seq` that the page starts below, or `None` if the cursor is malformed.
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
pub struct NameSearch {
    /// Text that the name has, or for a batch its id. Case does not matter.
    pub search: Option<String>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    /// The cursor returned with the previous page.
    cursor: Option<String>,
}

impl NameSearch {
    pub fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for NameSearch {
    fn check(&self) -> Checked {
        self.paging().check()
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Wait up to this many seconds for the job, Run, process or batch to end. The response is sent as soon as it ends.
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

/// A time in a query: RFC 3339, or a date, which means its start in UTC.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Moment(DateTime<Utc>);

impl TryFrom<String> for Moment {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // In a URL that was not encoded, the `+` of an offset has become a space.
        let with_plus = || text.rsplit_once(' ').map(|(time, offset)| format!("{time}+{offset}"));
        let time = (text.parse().ok())
            .or_else(|| with_plus()?.parse().ok())
            .or_else(|| Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc()));
        let time = time.filter(|time: &DateTime<Utc>| (1970..=9999).contains(&time.year()));
        time.map(Self).ok_or("expected a date such as 2030-01-31, or a time such as 2030-01-31T12:00:00Z")
    }
}

pub fn check_period(from: Option<Moment>, to: Option<Moment>) -> Checked {
    let is_reversed = from.zip(to).is_some_and(|(from, to)| from.0 > to.0);
    check::require(!is_reversed, "from", "must not be later than `to`")
}

impl From<Moment> for DateTime<Utc> {
    fn from(moment: Moment) -> Self {
        moment.0
    }
}
