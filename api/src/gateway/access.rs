//! Access control for private sites: previews and ports. The short-lived token in a link is exchanged for a
//! cookie, which the sandbox's server never sees.

use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, COOKIE, LOCATION, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_core::accounts::tokens;
use berm_types::failure::{Code, Failure};
use berm_types::id::TokenId;
use chrono::{TimeDelta, Utc};

use crate::http::reply::Result;
use crate::link_tokens::{PARAMETER, Signer};
use crate::state::Api;

const COOKIE_NAME: &str = "berm_preview";

const COOKIE_LIFETIME: TimeDelta = TimeDelta::hours(24);

/// Cookies or query parameters, split by name.
struct Extracted<'a> {
    /// The values of the pairs with the wanted name.
    values: Vec<&'a str>,
    /// All other pairs, as `name=value`.
    others: Vec<&'a str>,
}

fn extract<'a>(pairs: impl Iterator<Item = &'a str>, name: &str) -> Extracted<'a> {
    let (matching, others): (Vec<_>, _) = pairs
        .map(str::trim)
        .filter(|pair| !pair.is_empty())
        .partition(|pair| pair.split('=').next() == Some(name));
    let values = matching.iter().filter_map(|pair| Some(pair.split_once('=')?.1)).collect();
    Extracted { values, others }
}

/// Whether a page on another host made the request, other than by navigating to this site. Browsers treat
/// other sandboxes' pages as the same site, and send the cookie with their requests too.
fn is_cross_origin(request: &Request, host: &str) -> bool {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    match header("sec-fetch-site") {
        Some("same-origin" | "none") => false,
        Some(_) => !(request.method().is_safe() && header("sec-fetch-mode") == Some("navigate")),
        None => header("origin")
            .is_some_and(|from| !url::Url::parse(from).is_ok_and(|from| from.host_str() == Some(host))),
    }
}

pub enum Admission {
    /// The request may proceed for as long as this API token exists.
    Granted(TokenId),
    /// The URL contains a link token, so the client is redirected to the same URL without the token.
    Redirected(Response),
}

/// A site that only the holder of a link may visit.
pub struct PrivateSite<'a> {
    /// The id of an App, or the label of a port.
    pub name: &'a str,
    /// Tells a visitor who is refused where to get a link.
    pub advice: &'static str,
}

/// Checks the request's link token. If access is granted, removes berm's cookie from the request.
pub async fn admit(api: &Api, site: PrivateSite<'_>, host: &str, request: &mut Request) -> Result<Admission> {
    let now = Utc::now().timestamp();
    let link_signer = Signer::new(api, PARAMETER, site.name);
    let cookie_signer = Signer::new(api, COOKIE_NAME, site.name);
    let cookie_header = request
        .headers()
        .get_all(COOKIE)
        .iter()
        .map(|value| String::from_utf8_lossy(value.as_bytes()))
        .collect::<Vec<_>>()
        .join(";");
    let cookies = extract(cookie_header.split(';'), COOKIE_NAME);
    let query = extract(request.uri().query().unwrap_or_default().split('&'), PARAMETER);

    let from_link = query.values.iter().find_map(|value| link_signer.verify(value, now));
    let from_cookie = cookies
        .values
        .iter()
        .find_map(|value| cookie_signer.verify(value, now))
        .filter(|_| !is_cross_origin(request, host));
    let has_valid_link = from_link.is_some();
    let token = match from_link.or(from_cookie) {
        Some(token) if tokens::is_valid(&api.pool, &token).await? => token,
        _ => return Err(Failure::new(Code::Unauthenticated, site.advice).into()),
    };
    if query.values.is_empty() {
        request.headers_mut().remove(COOKIE);
        if !cookies.others.is_empty() {
            request.headers_mut().insert(COOKIE, cookies.others.join("; ").try_into()?);
        }
        return Ok(Admission::Granted(token));
    }

    let mut location = format!("{}{}", api.origin_of(host), request.uri().path());
    if !query.others.is_empty() {
        location.push('?');
        location.push_str(&query.others.join("&"));
    }
    let headers = [(LOCATION, location), (CACHE_CONTROL, "no-store".into())];
    let mut redirect = (StatusCode::TEMPORARY_REDIRECT, headers).into_response();
    if has_valid_link {
        // Over HTTPS, these attributes let the cookie work in another site's iframe.
        let attributes = if api.public_url.scheme() == "https" {
            "Secure; SameSite=None; Partitioned"
        } else {
            "SameSite=Lax"
        };
        let seconds = COOKIE_LIFETIME.num_seconds();
        let value = cookie_signer.sign(now + seconds, &token);
        let cookie = format!("{COOKIE_NAME}={value}; Path=/; Max-Age={seconds}; HttpOnly; {attributes}");
        redirect.headers_mut().insert(SET_COOKIE, cookie.try_into()?);
    }
    Ok(Admission::Redirected(redirect))
}

/// Confines the cookies that a sandbox's server sets to its own host, and drops any that would replace
/// berm's cookie.
pub fn confine_cookies(headers: &mut HeaderMap) {
    let kept: Vec<_> = headers
        .get_all(SET_COOKIE)
        .iter()
        .filter(|cookie| !has_name(cookie.as_bytes(), COOKIE_NAME))
        .filter_map(without_domain)
        .collect();
    headers.remove(SET_COOKIE);
    headers.extend(kept.into_iter().map(|cookie| (SET_COOKIE, cookie)));
}

/// Whether a `name=value` pair has this name, ignoring case.
fn has_name(pair: &[u8], name: &str) -> bool {
    let key = pair.split(|byte| *byte == b'=').next();
    key.is_some_and(|key| key.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
}

/// Removes the `Domain` attribute from a `Set-Cookie` value.
fn without_domain(cookie: &HeaderValue) -> Option<HeaderValue> {
    let mut parts = cookie.as_bytes().split(|byte| *byte == b';');
    let name_and_value = parts.next()?;
    let mut kept = vec![name_and_value];
    kept.extend(parts.filter(|attribute| !has_name(attribute, "domain")));
    HeaderValue::try_from(kept.join(&b';')).ok()
}
