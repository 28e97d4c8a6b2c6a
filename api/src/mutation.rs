//! What all mutations share: the idempotency key, recording a job, and answering for it.

use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::{IF_MATCH, IF_NONE_MATCH, LOCATION};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_core::failure::{Code, Failure};
use berm_core::id::{JobId, random_text};
use berm_core::jobs::{Job, Work};
use berm_core::keys::{self, Key, Receipt};
use berm_core::master_key::MasterKey;
use berm_core::network::Rules;
use berm_core::sandboxes::{self, Sandbox};
use berm_core::store::Object;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sqlx::PgConnection;

use crate::auth::Caller;
use crate::check::{self, Check};
use crate::input::{self, Nothing, Query};
use crate::reply::{self, Error, Result};
use crate::routes::Deleted;
use crate::routes::jobs::{JobView, result_of};
use crate::visits::Backoff;
use crate::{Api, admission, waiting};

pub const KEY_HEADER: &str = "idempotency-key";

pub struct Mutation<T = Nothing> {
    pub caller: Caller,
    pub body: T,
    key: String,
    key_given: bool,
    fingerprint: [u8; 32],
    respond_async: bool,
}

/// A mutation whose body is yet to be read.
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
    /// `identity` is the same for two bodies that mean the same.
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
        Query::<Nothing>::from_request_parts(&mut parts, api).await?;
        let (body, canonical) = input::json(&parts.headers, body).await?;
        Ok(upload.with_body(body, canonical))
    }
}

fn given_key(parts: &Parts) -> Result<Option<String>, Failure> {
    let mut given = parts.headers.get_all(KEY_HEADER).iter();
    let Some(first) = given.next() else { return Ok(None) };
    check::require(given.all(|other| other == first), "Idempotency-Key", "must be given once")?;
    let key =
        str::from_utf8(first.as_bytes()).map_err(|_| Failure::invalid("`Idempotency-Key` must be UTF-8."))?;
    check::length(
        "Idempotency-Key",
        key,
        1..=if reply::is_app_surface(parts.uri.path()) { 200 } else { 128 },
    )?;
    Ok(Some(key.into()))
}

/// This is stored, so a change here would make the retry of an earlier request a conflict. It is
/// keyed, because a request may hold a Secret that could be guessed from a plain hash.
fn fingerprint(key: &MasterKey, parts: &Parts, body: &Value) -> [u8; 32] {
    let conditions = [IF_MATCH, IF_NONE_MATCH].map(|name| parts.headers.get(name).map(HeaderValue::as_bytes));
    let query = parts.uri.query().unwrap_or_default();
    let request = serde_json::json!([parts.method.as_str(), parts.uri.path(), query, conditions, body]);
    blake3::keyed_hash(&key.derive("berm requests 1"), request.to_string().as_bytes()).into()
}

fn prefers_async(headers: &HeaderMap) -> bool {
    let lists = headers.get_all("prefer").iter().filter_map(|value| value.to_str().ok());
    lists
        .flat_map(|list| list.split([',', ';']))
        .any(|wish| wish.trim().eq_ignore_ascii_case("respond-async"))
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

    /// For a request that does long work before it is recorded.
    pub async fn is_replay(&self) -> Result<bool> {
        Ok(keys::find(&mut *self.caller.db().await?, &self.key()).await?.is_some())
    }

    /// Runs `record` in one transaction with the claim on the key, unless an earlier request has
    /// the key. Returns the receipt of whichever was recorded.
    pub async fn once(
        &self,
        receipt: Receipt,
        record: impl AsyncFnOnce(&mut PgConnection) -> Result<()>,
    ) -> Result<Receipt> {
        let mut db = self.caller.api.pool.begin().await?;
        let earlier = keys::claim(&mut db, &self.key(), &receipt).await?;
        if earlier.is_none() {
            record(&mut db).await?;
        }
        db.commit().await?;
        Ok(earlier.unwrap_or(receipt))
    }

    /// As [`Self::once`], for a change to an App or Environment that is no job, and so never waits.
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
        self.once(Receipt::of(resource, None), record).await
    }

    /// As [`Self::change`], for one to the network's rules. It returns once they are enforced.
    pub async fn change_rules(
        &self,
        owner: &str,
        resource: &impl ToString,
        record: impl AsyncFnOnce(&mut PgConnection, &Sandbox) -> anyhow::Result<()>,
    ) -> Result<Receipt> {
        let announced = async |db: &mut PgConnection, sandbox: &Sandbox| {
            record(db, sandbox).await?;
            Rules::announce(db, sandbox).await
        };
        let (receipt, mut backoff) = (self.change(owner, resource, announced).await?, Backoff::default());
        let enforced = async {
            let sandbox = self.caller.sandbox(owner).await?.id;
            while !Rules::are_enforced(&mut *self.caller.db().await?, &sandbox).await? {
                tokio::time::sleep(backoff.next()).await;
            }
            Ok(receipt)
        };
        let late = Failure::new(
            Code::RequestTimeout,
            "The change is stored, but its worker has not confirmed it. Retry with the same Idempotency-Key.",
        );
        tokio::time::timeout(Duration::from_secs(self.caller.api.settings.wait_seconds), enforced)
            .await
            .unwrap_or(Err(late.into()))
    }

    /// Records a job, and answers with its result, or with the job if the client will not wait.
    pub async fn submit(&self, owner: &str, work: Work) -> Result<Response> {
        let id = JobId::random();
        let mut waiter = self.caller.api.waiters.join(id.as_str());
        let receipt = self.record_job(&id, owner, &work).await?;
        // A job that was just recorded is not worth reading until its end is announced.
        if !self.respond_async && receipt.job_id.as_ref() == Some(&id) {
            waiter.pause(Duration::MAX).await;
        }
        Ok(self.await_job(&receipt, &work).await)
    }

    /// As [`Self::submit`], for a job whose upload is in the store.
    pub async fn submit_upload(&self, id: JobId, owner: &str, work: Work) -> Result<Response> {
        let receipt = self.record_job(&id, owner, &work).await;
        // After any other error the job may have been recorded, and the scheduler will tell.
        if receipt
            .as_ref()
            .map_or_else(|error| error.0.is::<Failure>(), |receipt| receipt.job_id.as_ref() != Some(&id))
        {
            self.caller.api.store.delete(&Object::upload(&id)).await.ok();
        }
        Ok(self.await_job(&receipt?, &work).await)
    }

    async fn record_job(&self, id: &JobId, owner: &str, work: &Work) -> Result<Receipt> {
        let record = async |db: &mut PgConnection| {
            let sandbox = sandboxes::find_and_lock(db, self.caller.scope(), owner).await?;
            Ok(admission::submit(db, &sandbox, id, work, !self.respond_async).await?)
        };
        self.once(Receipt { job_id: Some(id.clone()), resource_id: None }, record).await
    }

    async fn await_job(&self, receipt: &Receipt, work: &Work) -> Response {
        let limit = Duration::from_secs(self.caller.api.settings.wait_seconds) + work.own_time();
        let outcome =
            async { self.outcome(receipt.job_id.as_ref().context("the key has no job")?, limit).await };
        self.answer(receipt, outcome).await
    }

    /// The answer to a delete on `/v1`.
    pub async fn deleted(&self, receipt: &Receipt) -> Response {
        self.answer(receipt, async { Ok(reply::data(Deleted::of(receipt.resource_id()))) }).await
    }

    /// Answers with `usual`, or with the job if there is one and the client asked for that.
    pub async fn answer(
        &self,
        receipt: &Receipt,
        usual: impl Future<Output = Result<impl IntoResponse>>,
    ) -> Response {
        let mut response = match &receipt.job_id {
            Some(job) if self.respond_async => self.accepted(job).await.into_response(),
            _ => usual.await.into_response(),
        };
        let job = receipt.job_id.as_ref().map(|job| ("job-id", job.as_str()));
        for (name, value) in job.into_iter().chain([(KEY_HEADER, &*self.key)]) {
            HeaderValue::from_bytes(value.as_bytes())
                .map(|value| response.headers_mut().insert(name, value))
                .ok();
        }
        response
    }

    async fn accepted(&self, id: &JobId) -> Result<impl IntoResponse> {
        let job = waiting::until_ended(&self.caller, id, Duration::ZERO).await?;
        let applied = [("preference-applied", "respond-async")];
        Ok((StatusCode::ACCEPTED, location(id), applied, reply::data(JobView::of(&self.caller.api, job)?)))
    }

    async fn outcome(&self, id: &JobId, limit: Duration) -> Result<Response> {
        let job: Job = waiting::until_ended(&self.caller, id, limit).await?;
        Ok(match (result_of(&self.caller.api, &job)?, job.http_status, job.error) {
            (Some(body), Some(status), _) => {
                (StatusCode::from_u16(status.try_into()?)?, Json(body)).into_response()
            }
            (_, _, Some(failure)) => Error::from(failure).into_response(),
            _ => {
                let message = format!("The job has not ended yet, and goes on. Follow it at /v1/jobs/{id}.");
                (location(id), Error::from(Failure::new(Code::RequestTimeout, message))).into_response()
            }
        })
    }
}

fn location(job: &JobId) -> [(axum::http::HeaderName, String); 1] {
    [(LOCATION, format!("/v1/jobs/{job}"))]
}
