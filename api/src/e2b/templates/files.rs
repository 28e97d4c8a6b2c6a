//! The files of a template's `COPY` steps. The SDKs upload them without the API key, so the URL is signed.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::HOST;
use axum::http::{HeaderMap, StatusCode, Uri};
use berm_core::accounts::audit::Action;
use berm_core::accounts::tokens;
use berm_core::builds::scratch_files;
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use chrono::{TimeDelta, Utc};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::builds::request::template_files_name;
use crate::http::auth::Caller;
use crate::http::body::BodyReader;
use crate::http::check::{self, Check, Checked};
use crate::http::input::{ItemId, NoFields, Query};
use crate::http::reply::Result;
use crate::http::revocation;
use crate::link_tokens::Signer;
use crate::scratch;
use crate::state::Api;

const URL_LIFETIME: TimeDelta = TimeDelta::hours(1);

fn check_hash(hash: &str) -> Checked {
    let is_hash = (1..=128).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_alphanumeric());
    check::require(is_hash, "hash", "must be 1 to 128 letters and digits")
}

fn signer(api: &Api, account: &AccountId, hash: &str) -> Signer {
    Signer::new(api, "template-files", &format!("{account}/{hash}"))
}

/// All templates of an account share their uploads, so the template in the path does not matter.
pub async fn locate(
    caller: Caller,
    ItemId(hash): ItemId,
    _: Query<NoFields>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    let api = &caller.api;
    let account = caller.require_account_scope("builds templates")?;
    check_hash(&hash)?;
    let found =
        scratch_files::take_into_use(&mut *caller.db().await?, account, &template_files_name(&hash)).await?;
    let signature =
        signer(api, account, &hash).sign((Utc::now() + URL_LIFETIME).timestamp(), &caller.token.id);
    // Without a public URL, the address that the API listens on may be one that the client cannot reach.
    let origin = match (&api.settings.public_url, headers.get(HOST).and_then(|host| host.to_str().ok())) {
        (None, Some(host)) => format!("http://{host}"),
        _ => api.public_url.as_str().trim_end_matches('/').into(),
    };
    let url = format!("{origin}/templates/any/files/{hash}?account={account}&signature={signature}");
    Ok((StatusCode::CREATED, Json(json!({ "present": found.is_some(), "url": url }))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signed {
    account: AccountId,
    signature: String,
}

impl Check for Signed {}

pub async fn upload(
    State(api): State<Api>,
    ItemId(hash): ItemId,
    Query(signed): Query<Signed>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode> {
    let token = signer(&api, &signed.account, &hash).verify(&signed.signature, Utc::now().timestamp());
    let token =
        token.ok_or(Failure::new(Code::Unauthenticated, "The upload's URL is not valid, or has expired."))?;
    let token = tokens::authenticate_derived(&api.pool, &token).await?.ok_or_else(revocation::failure)?;
    api.fairness.admit(&api.pool, &token).await?;
    Action::of_request(&token, "PUT", uri.path(), None).record_alone(&api.pool).await?;
    let mut body =
        BodyReader::new(&headers, body, api.settings.build_context_mib << 20, Code::PayloadTooLarge)?;
    scratch::store(&api, &signed.account, &template_files_name(&hash), &mut body, None).await?;
    Ok(StatusCode::OK)
}
