//! File and archive operations, shared by Apps and Environments. The routes are in `apps/files.rs` and
//! `v1/files.rs`.

pub mod list;
pub mod read;
pub mod replace;
pub mod write;

use axum::extract::FromRequestParts;
use axum::http::header::HeaderName;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use berm_protocol::paths::{self, Access};
use berm_types::failure::{Code, Failure};
use serde::Deserialize;

use crate::http::auth::Caller;
use crate::http::check::{self, Check};
use crate::http::input::Query;
use crate::http::path::parameter;
use crate::http::reply::{Error, Result};
use crate::http::surface::Surface;
use crate::state::Api;

/// Which paths a client may name.
#[derive(Clone, Copy, PartialEq)]
pub enum PathRules {
    /// Some names are reserved, and some paths are read-only.
    App,
    /// Any well-formed relative path.
    Environment,
}

/// Where a request's paths start.
#[derive(Clone, Copy, PartialEq)]
pub enum Base {
    WorkingFolder,
    Root,
}

impl Base {
    /// `absolute` is the query parameter.
    fn of(absolute: Option<bool>, rules: PathRules) -> Result<Self, Failure> {
        if absolute != Some(true) {
            return Ok(Self::WorkingFolder);
        }
        check::require(rules == PathRules::Environment, "absolute", "is only for Environments")?;
        Ok(Self::Root)
    }

    /// Validates a client's path, and returns it as the agent takes it: with a leading `/` if it is absolute.
    fn resolve(self, path: &str, rules: PathRules, access: Access) -> Result<String, Failure> {
        if self == Self::WorkingFolder {
            return check_path(path, rules, access).map(|()| path.into());
        }
        let from_root =
            Some(path.strip_prefix('/').unwrap_or(path)).filter(|rest| !rest.is_empty()).unwrap_or(".");
        check_path(from_root, rules, access).map(|()| format!("/{from_root}"))
    }
}

/// The one query parameter that decides how a path is read.
#[derive(Deserialize)]
struct AbsoluteQuery {
    absolute: Option<bool>,
}

impl Check for AbsoluteQuery {}

/// The `{path}` of a route, percent-decoded once and validated. It begins with `/` if it is absolute.
pub struct FilePath(pub String);

impl FromRequestParts<Api> for FilePath {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        match Self::parse(parts, api).await {
            Ok(path) => Ok(path),
            Err(error) => {
                // Authenticate first, so that a request without a valid token gets 401.
                Caller::from_request_parts(parts, api).await?;
                Err(error)
            }
        }
    }
}

impl FilePath {
    async fn parse(parts: &mut Parts, api: &Api) -> Result<Self> {
        let Query(AbsoluteQuery { absolute }) = Query::from_request_parts(parts, api).await?;
        let access = if parts.method.is_safe() { Access::Read } else { Access::Write };
        let rules = if Surface::of(parts.uri.path()) == Surface::Apps {
            PathRules::App
        } else {
            PathRules::Environment
        };
        let path = String::from_utf8(parameter(parts, 1))
            .map_err(|_| Failure::new(Code::InvalidPath, "The path is not UTF-8."))?;
        Ok(Self(Base::of(absolute, rules)?.resolve(&path, rules, access)?))
    }
}

/// Handles `…/files/`, which the wildcard routes do not match.
pub async fn refuse_empty_path(_: Caller) -> Error {
    Failure::new(Code::InvalidPath, "The path is empty. To list files, leave out the last `/`.").into()
}

fn check_path(path: &str, rules: PathRules, access: Access) -> Result<(), Failure> {
    paths::validate(path.as_bytes())?;
    if rules == PathRules::App {
        paths::check_reserved(path.as_bytes(), access)?;
    }
    Ok(())
}

/// Validates the `path` query parameter, which may end in `/`. The default is the base itself.
fn path_in_query(given: Option<&str>, base: Base, rules: PathRules) -> Result<String, Failure> {
    let path =
        given.map_or(".", |path| path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path));
    base.resolve(path, rules, Access::Read)
}

/// The hashes in an `If-Match` or `If-None-Match` header. Quotes are optional, since a shell may strip them.
fn entity_tags(headers: &HeaderMap, name: HeaderName) -> Option<Vec<String>> {
    if !headers.contains_key(&name) {
        return None;
    }
    let lists = headers.get_all(&name).iter().map(|value| value.to_str().unwrap_or_default());
    Some(lists.flat_map(|list| list.split(',')).map(normalize_tag).take(100).collect())
}

fn normalize_tag(tag: &str) -> String {
    tag.trim().trim_start_matches("W/").trim_matches('"').to_ascii_lowercase()
}

fn etag(sha256: &str) -> Result<HeaderValue> {
    Ok(format!("\"{sha256}\"").try_into()?)
}
