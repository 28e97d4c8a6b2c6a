//! Who may see a preview. The short-lived preview token in a link is swapped for one in a cookie, which the
//! App's server never sees.

use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, COOKIE, LOCATION, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_core::accounts::tokens;
use berm_types::failure::{Code, Failure};
use berm_types::id::{AppId, TokenId};
use chrono::{TimeDelta, Utc};

use crate::http::reply::Result;
use crate::preview_tokens::{PARAMETER, Signer};
use crate::state::Api;

const COOKIE_NAME: &str = "berm_preview";

const COOKIE_LIFE: TimeDelta = TimeDelta::hours(24);

/// The values of the pairs named `name`, and the other pairs.
fn extract<'a>(pairs: impl Iterator<Item = &'a str>, name: &str) -> (Vec<&'a str>, Vec<&'a str>) {
    let (ours, others): (Vec<_>, _) = pairs
        .map(str::trim)
        .filter(|pair| !pair.is_empty())
        .partition(|pair| pair.split('=').next() == Some(name));
    (ours.iter().filter_map(|pair| Some(pair.split_once('=')?.1)).collect(), others)
}

/// Whether another host's page makes the request, other than by leading to the preview. Browsers
/// count the pages of other Apps as the same site, and send the cookie for them too.
fn is_foreign(request: &Request, host: &str) -> bool {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    match header("sec-fetch-site") {
        Some("same-origin" | "none") => false,
        Some(_) => !(request.method().is_safe() && header("sec-fetch-mode") == Some("navigate")),
        None => header("origin")
            .is_some_and(|from| !url::Url::parse(from).is_ok_and(|from| from.host_str() == Some(host))),
    }
}

pub enum Admission {
    /// The request may go on, for as long as this token exists.
    Granted(TokenId),
    /// The request has a pass in its URL, and is sent on without it.
    Redirected(Response),
}

/// Takes the cookie out of a request that may go on.
pub async fn admit(api: &Api, app: &AppId, host: &str, request: &mut Request) -> Result<Admission> {
    let (now, origin, for_cookie) =
        (Utc::now().timestamp(), api.origin_of(host), Signer::new(api, COOKIE_NAME, app));
    let cookies = request
        .headers()
        .get_all(COOKIE)
        .iter()
        .map(|value| String::from_utf8_lossy(value.as_bytes()))
        .collect::<Vec<_>>()
        .join(";");
    let (held, cookies) = extract(cookies.split(';'), COOKIE_NAME);
    let (shown, query) = extract(request.uri().query().unwrap_or_default().split('&'), PARAMETER);
    let invitation = shown.iter().find_map(|pass| Signer::new(api, PARAMETER, app).accept(pass, now));
    let by_cookie =
        held.iter().find_map(|pass| for_cookie.accept(pass, now)).filter(|_| !is_foreign(request, host));
    let is_invited = invitation.is_some();
    let token = match invitation.or(by_cookie) {
        Some(token) if tokens::exists(&api.pool, &token).await? => token,
        _ => {
            let message = "This preview needs a fresh URL from POST /api/apps/{id}/preview.";
            return Err(Failure::new(Code::Unauthenticated, message).into());
        }
    };
    if shown.is_empty() {
        request.headers_mut().remove(COOKIE);
        request.headers_mut().extend(
            (!cookies.is_empty())
                .then(|| HeaderValue::try_from(cookies.join("; ")))
                .transpose()?
                .map(|cookies| (COOKIE, cookies)),
        );
        return Ok(Admission::Granted(token));
    }
    let location = format!(
        "{origin}{}{}{}",
        request.uri().path(),
        if query.is_empty() { "" } else { "?" },
        query.join("&")
    );
    let mut redirect =
        (StatusCode::TEMPORARY_REDIRECT, [(LOCATION, location), (CACHE_CONTROL, "no-store".into())])
            .into_response();
    if is_invited {
        // Over HTTPS it also works in a frame of another site.
        let reach = if api.public_url.scheme() == "https" {
            "Secure; SameSite=None; Partitioned"
        } else {
            "SameSite=Lax"
        };
        let (pass, seconds) =
            (for_cookie.pass(now + COOKIE_LIFE.num_seconds(), &token), COOKIE_LIFE.num_seconds());
        redirect.headers_mut().insert(
            SET_COOKIE,
            format!("{COOKIE_NAME}={pass}; Path=/; Max-Age={seconds}; HttpOnly; {reach}").try_into()?,
        );
    }
    Ok(Admission::Redirected(redirect))
}

/// Keeps the cookies that a server sets to its own host, and away from the pass.
pub fn guard_cookies(headers: &mut HeaderMap) {
    let named = |part: &[u8], name: &str| {
        part.split(|byte| *byte == b'=')
            .next()
            .is_some_and(|key| key.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
    };
    let confine = |cookie: &HeaderValue| {
        let parts = cookie
            .as_bytes()
            .split(|byte| *byte == b';')
            .enumerate()
            .filter(|(index, part)| *index == 0 || !named(part, "domain"));
        HeaderValue::try_from(parts.map(|(_, part)| part).collect::<Vec<_>>().join(&b';')).ok()
    };
    let kept: Vec<_> = headers
        .get_all(SET_COOKIE)
        .iter()
        .filter(|cookie| !named(cookie.as_bytes(), COOKIE_NAME))
        .filter_map(confine)
        .collect();
    headers.remove(SET_COOKIE);
    headers.extend(kept.into_iter().map(|cookie| (SET_COOKIE, cookie)));
}
