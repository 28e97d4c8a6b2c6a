//! File and archive operations, shared by Apps and Environments. The routes are in `apps/files.rs` and
//! `v1/files.rs`.

pub mod list;
pub mod read;
pub mod write;

use axum::extract::FromRequestParts;
use axum::http::header::HeaderName;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use berm_protocol::paths::{self, Access};
use berm_types::failure::{Code, Failure};

use crate::http::auth::Caller;
use crate::http::input;
use crate::http::reply::{self, Error, Result};
use crate::state::Api;

/// Which paths a client may name.
#[derive(Clone, Copy, PartialEq)]
pub enum PathRules {
    /// Some names are reserved, and some paths are read-only.
    App,
    /// Any well-formed relative path.
    Environment,
}

/// The `{path}` of a route, percent-decoded once and validated.
pub struct FilePath(pub String);

impl FromRequestParts<Api> for FilePath {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        match Self::parse(parts) {
            Ok(path) => Ok(path),
            Err(failure) => {
                // Authenticate first, so that a request without a valid token gets 401.
                Caller::from_request_parts(parts, api).await?;
                Err(failure.into())
            }
        }
    }
}

impl FilePath {
    fn parse(parts: &Parts) -> Result<Self, Failure> {
        let access = if parts.method.is_safe() { Access::Read } else { Access::Write };
        let rules =
            if reply::is_app_surface(parts.uri.path()) { PathRules::App } else { PathRules::Environment };
        let path = String::from_utf8(input::parameter(parts, 1))
            .map_err(|_| Failure::new(Code::InvalidPath, "The path is not UTF-8."))?;
        check_path(&path, rules, access)?;
        Ok(Self(path))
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

/// Validates the `path` query parameter, which may end in `/`. The default is the working folder.
fn path_in_query(given: Option<&str>, rules: PathRules) -> Result<&str, Failure> {
    let path =
        given.map_or(".", |path| path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path));
    check_path(path, rules, Access::Read).map(|()| path)
}

/// The hashes in an `If-Match` or `If-None-Match` header. Quotes are optional, since a shell may strip them.
fn entity_tags(headers: &HeaderMap, name: HeaderName) -> Option<Vec<String>> {
    if !headers.contains_key(&name) {
        return None;
    }
    let lists = headers.get_all(&name).iter().map(|value| value.to_str().unwrap_or_default());
    let normalize = |tag: &str| tag.trim().trim_start_matches("W/").trim_matches('"').to_ascii_lowercase();
    Some(lists.flat_map(|list| list.split(',')).map(normalize).take(100).collect())
}

fn etag(sha256: &str) -> Result<HeaderValue> {
    Ok(format!("\"{sha256}\"").try_into()?)
}
