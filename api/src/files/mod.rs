//! Files and archives. Apps and Environments share all but the spelling, which each has a file for.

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

/// The `{path}` of a route, decoded once and judged by its form.
pub struct FilePath(pub String);

impl FromRequestParts<Api> for FilePath {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        let access = if parts.method.is_safe() { Access::Read } else { Access::Write };
        let path = String::from_utf8(input::parameter(parts, 1))
            .map_err(|_| Failure::new(Code::InvalidPath, "The path is not UTF-8."));
        match path.and_then(|path| {
            check_path(&path, reply::is_app_surface(parts.uri.path()), access).map(|()| path)
        }) {
            Ok(path) => Ok(Self(path)),
            Err(refusal) => Caller::from_request_parts(parts, api).await.and(Err(refusal.into())),
        }
    }
}

/// A wildcard does not match nothing.
pub async fn refuse_empty_path(_: Caller) -> Error {
    Failure::new(Code::InvalidPath, "The path is empty. To list files, leave out the last `/`.").into()
}

fn check_path(path: &str, guarded: bool, access: Access) -> Result<(), Failure> {
    paths::check_form(path.as_bytes())?;
    Ok(if guarded { paths::check_guards(path.as_bytes(), access) } else { Ok(()) }?)
}

/// It may end in `/`. Without one, the working folder is meant.
fn path_in_query(given: Option<&str>, guarded: bool) -> Result<&str, Failure> {
    let path =
        given.map_or(".", |path| path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path));
    check_path(path, guarded, Access::Read).map(|()| path)
}

/// The hashes that a conditional header lists. Quotes that a shell has eaten do no harm.
fn tags(headers: &HeaderMap, name: HeaderName) -> Option<Vec<String>> {
    let lists = headers.get_all(&name).iter().map(|value| value.to_str().unwrap_or_default());
    let tag = |tag: &str| tag.trim().trim_start_matches("W/").trim_matches('"').to_ascii_lowercase();
    headers.contains_key(&name).then(|| lists.flat_map(|list| list.split(',')).map(tag).take(100).collect())
}

fn etag(sha256: &str) -> Result<HeaderValue> {
    Ok(format!("\"{sha256}\"").try_into()?)
}
