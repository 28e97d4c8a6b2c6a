//! Mutating requests and their idempotency keys. A mutation is recorded at most once per key. The methods
//! that build its response are in [`crate::jobs::respond`].

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::{IF_MATCH, IF_NONE_MATCH};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use berm_core::db::root_key::RootKey;
use berm_core::engine::idempotency::{self, Key, Receipt};
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_core::environments::network_rules::Rules;
use berm_types::failure::{Code, Failure};
use berm_types::id::random_text;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sqlx::PgConnection;

use super::auth::Caller;
use super::check::{self, Check};
use super::input::{NoFields, Query};
use super::reply::{Error, Result};
use super::surface::Surface;
use crate::backoff::Backoff;
use crate::fairness;
use crate::state::Api;

pub const KEY_HEADER: &str = "idempotency-key";

/// An authenticated mutating request with a validated body.
pub struct Mutation<T = NoFields> {
    pub caller: Caller,
    pub body: T,
    /// The client's idempotency key, or a random key if the client sent none.
    pub key: String,
    pub key_given: bool,
    /// Tells a retry from a different request that reuses the key.
    fingerprint: [u8; 32],
    /// Whether the client sent `Prefer: respond-async`.
    pub respond_async: bool,
}

/// A mutation whose handler reads the body itself, or needs no body.
pub struct Upload {
    pub caller: Caller,
    pub parts: Parts,
    key: Option<String>,
}

impl FromRequestParts<Api> for Upload {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        Ok(Self {
            caller: Caller::from_request_parts(parts, api).await?,
            key: given_key(parts)?,
            parts: parts.clone(),
        })
    }
}

impl Upload {
    /// `identity` goes into the fingerprint. It must be equal for equivalent bodies.
    pub fn with_body<T>(self, body: T, identity: impl Into<Value>) -> Mutation<T> {
        Mutation {
            fingerprint: fingerprint(&self.caller.api.key, &self.parts, &identity.into()),
            caller: self.caller,
            body,
            key_given: self.key.is_some(),
            key: self.key.unwrap_or_else(|| random_text(32)),
            respond_async: prefers_async(&self.parts.headers),
        }
    }
}

impl<T: DeserializeOwned + Check> FromRequest<Api> for Mutation<T> {
    type Rejection = Error;

    async fn from_request(request: Request, api: &Api) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let upload = Upload::from_request_parts(&mut parts, api).await?;
        Query::<NoFields>::from_request_parts(&mut parts, api).await?;
        let parsed = crate::http::body::json(&parts.headers, body).await?;
        Ok(upload.with_body(parsed.body, parsed.canonical))
    }
}

fn given_key(parts: &Parts) -> Result<Option<String>, Failure> {
    let mut given = parts.headers.get_all(KEY_HEADER).iter();
    let Some(first) = given.next() else { return Ok(None) };
    check::require(given.all(|other| other == first), "Idempotency-Key", "must be given once")?;
    let key =
        str::from_utf8(first.as_bytes()).map_err(|_| Failure::invalid("`Idempotency-Key` must be UTF-8."))?;
    let max_length = match Surface::of(parts.uri.path()) {
        Surface::Apps => 200,
        Surface::E2bControl => 255,
        _ => 128,
    };
    check::length("Idempotency-Key", key, 1..=max_length)?;
    Ok(Some(key.into()))
}

/// Hashes a request. Fingerprints are stored, so changing this function would turn retries of earlier
/// requests into conflicts. The hash is keyed, because a Secret in a request could be guessed from a plain
/// hash.
fn fingerprint(key: &RootKey, parts: &Parts, body: &Value) -> [u8; 32] {
    let conditions = [IF_MATCH, IF_NONE_MATCH].map(|name| parts.headers.get(name).map(HeaderValue::as_bytes));
    let query = parts.uri.query().unwrap_or_default();
    let request = serde_json::json!([parts.method.as_str(), parts.uri.path(), query, conditions, body]);
    blake3::keyed_hash(&key.request_key, request.to_string().as_bytes()).into()
}

fn prefers_async(headers: &HeaderMap) -> bool {
    let lists = headers.get_all("prefer").iter().filter_map(|value| value.to_str().ok());
    lists
        .flat_map(|list| list.split([',', ';']))
        .any(|preference| preference.trim().eq_ignore_ascii_case("respond-async"))
}

impl<T> Mutation<T> {
    pub fn require_key(&self) -> Result<()> {
        Ok(check::require(
            self.key_given,
            "Idempotency-Key",
            "is a required header here, so that a retry is safe",
        )?)
    }

    fn key(&self) -> Key<'_> {
        Key { scope: self.caller.scope().name(), key: &self.key, fingerprint: self.fingerprint }
    }

    /// Claims the idempotency key, adds an entry to the audit log and runs `record`, in one transaction. If an
    /// earlier request holds the key, only returns the earlier receipt.
    pub async fn record_once(
        &self,
        receipt: Receipt,
        record: impl AsyncFnOnce(&mut PgConnection) -> Result<()>,
    ) -> Result<Receipt> {
        let Caller { api, action, .. } = &self.caller;
        api.fairness.take_slot(&self.caller.scope().account_id).await?;
        let mut db = api.pool.begin().await?;
        let earlier = idempotency::claim(&mut db, &self.key(), &receipt).await?;
        if earlier.is_none() {
            action.record(&mut db, receipt.resource_id.as_deref(), receipt.job_id.as_ref()).await?;
            record(&mut db).await?;
        }
        db.commit().await?;
        Ok(earlier.unwrap_or(receipt))
    }

    /// Like [`Self::record_once`], with the sandbox of an App or Environment locked. For a change that needs
    /// no job, and so never waits in the queue.
    pub async fn change(
        &self,
        owner: &str,
        resource: &impl ToString,
        record: impl AsyncFnOnce(&mut PgConnection, &Sandbox) -> anyhow::Result<()>,
    ) -> Result<Receipt> {
        let record = async |db: &mut PgConnection| {
            let sandbox = sandboxes::find_and_lock(db, self.caller.scope(), owner).await?;
            Ok(record(db, &sandbox).await?)
        };
        self.record_once(Receipt::of(resource, None), record).await
    }

    /// Like [`Self::change`], for a change to the network rules. Returns once the new rules are enforced.
    pub async fn change_rules(
        &self,
        owner: &str,
        resource: &impl ToString,
        record: impl AsyncFnOnce(&mut PgConnection, &Sandbox) -> anyhow::Result<()>,
    ) -> Result<Receipt> {
        let record_and_announce = async |db: &mut PgConnection, sandbox: &Sandbox| {
            record(db, sandbox).await?;
            Rules::notify_worker(db, sandbox).await
        };
        let receipt = self.change(owner, resource, record_and_announce).await?;
        fairness::release_slot();
        let mut backoff = Backoff::default();
        let enforced = async {
            let sandbox = self.caller.sandbox(owner).await?.id;
            while !Rules::are_enforced(&mut *self.caller.db().await?, &sandbox).await? {
                tokio::time::sleep(backoff.next()).await;
            }
            Ok(receipt)
        };
        let timed_out = Failure::new(
            Code::RequestTimeout,
            "The change is stored, but its worker has not confirmed it. Retry with the same Idempotency-Key.",
        );
        tokio::time::timeout(self.caller.api.settings.wait(), enforced).await.unwrap_or(Err(timed_out.into()))
    }
}
