//! Records a mutation's job, and builds the response.

use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::http::header::LOCATION;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::work::Work;
use berm_storage::Object;
use berm_types::envelopes::Deleted;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use sqlx::PgConnection;

use super::admission::{self, Client};
use super::{render, waiting};
use crate::http::idempotency::{KEY_HEADER, Mutation};
use crate::http::reply::{self, Error, Result};

impl<T> Mutation<T> {
    /// Records a job. Responds with its outcome, or with the job itself if the client will not wait.
    pub async fn submit(&self, owner: &str, work: Work) -> Result<Response> {
        let id = JobId::random();
        let mut waiter = self.caller.api.waiters.subscribe(id.as_str());
        let receipt = self.record_job(&id, owner, &work).await?;
        // Every job sends a notification when it ends, so a new job is first read after that.
        if !self.respond_async && receipt.job_id.as_ref() == Some(&id) {
            waiter.wait(Duration::MAX).await;
        }
        Ok(self.await_job(&receipt, &work).await)
    }

    /// Records a job, and waits until it has succeeded. For a route that builds its own response.
    pub async fn perform(&self, owner: &str, work: Work) -> Result<(JobId, Outcome)> {
        let job =
            self.record_job(&JobId::random(), owner, &work).await?.job_id.context("the key has no job")?;
        let outcome =
            waiting::until_succeeded(&self.caller.api, self.caller.scope(), &job, work.allowed_time())
                .await?;
        Ok((job, outcome))
    }

    /// Like [`Self::submit`], for a job whose upload is already in the store.
    pub async fn submit_upload(&self, id: JobId, owner: &str, work: Work) -> Result<Response> {
        let receipt = self.record_job(&id, owner, &work).await;
        self.delete_upload_if_unused(&id, &receipt).await;
        Ok(self.await_job(&receipt?, &work).await)
    }

    /// Deletes the upload of job `id` if the request was refused or replayed. Call after trying to record the
    /// job.
    pub async fn delete_upload_if_unused(&self, id: &JobId, recorded: &Result<Receipt>) {
        if is_upload_unused(id, recorded) {
            self.caller.api.store.delete(&Object::upload(&self.caller.scope().account_id, id)).await.ok();
        }
    }

    async fn record_job(&self, id: &JobId, owner: &str, work: &Work) -> Result<Receipt> {
        let record = async |db: &mut PgConnection| {
            let sandbox = sandboxes::find_and_lock(db, self.caller.scope(), owner).await?;
            Ok(admission::submit(db, &sandbox, id, work, self.client()).await?)
        };
        let resource_id = match work {
            Work::Fork(fork) => Some(fork.child.to_string()),
            _ => None,
        };
        self.record_once(Receipt { job_id: Some(id.clone()), resource_id }, record).await
    }

    pub fn client(&self) -> Client {
        if self.respond_async { Client::DoesNotWait } else { Client::Waits }
    }

    pub async fn await_job(&self, receipt: &Receipt, work: &Work) -> Response {
        self.respond_with_outcome(receipt, self.caller.api.settings.wait() + work.allowed_time()).await
    }

    /// Responds with the outcome of the receipt's job, after waiting up to `limit` for it.
    pub async fn respond_with_outcome(&self, receipt: &Receipt, limit: Duration) -> Response {
        let outcome =
            async { self.outcome(receipt.job_id.as_ref().context("the key has no job")?, limit).await };
        self.respond(receipt, outcome).await
    }

    /// Responds to a delete on `/v1`.
    pub async fn respond_deleted(&self, receipt: &Receipt) -> Response {
        self.respond(receipt, async { Ok(reply::data(Deleted::of(receipt.resource_id()))) }).await
    }

    /// Responds with `normal`, or with 202 and the job if there is a job and the client sent `Prefer:
    /// respond-async`. Adds the `Job-Id` and `Idempotency-Key` headers.
    pub async fn respond(
        &self,
        receipt: &Receipt,
        normal: impl Future<Output = Result<impl IntoResponse>>,
    ) -> Response {
        let mut response = match &receipt.job_id {
            Some(job) if self.respond_async => self.accepted(job).await.into_response(),
            _ => normal.await.into_response(),
        };
        let job = receipt.job_id.as_ref().map(|job| ("job-id", job.as_str()));
        for (name, value) in job.into_iter().chain([(KEY_HEADER, &*self.key)]) {
            if let Ok(value) = HeaderValue::from_bytes(value.as_bytes()) {
                response.headers_mut().insert(name, value);
            }
        }
        response
    }

    async fn accepted(&self, id: &JobId) -> Result<impl IntoResponse> {
        let job = waiting::until_ended(&self.caller, id, Duration::ZERO).await?;
        let applied = [("preference-applied", "respond-async")];
        Ok((StatusCode::ACCEPTED, location(id), applied, reply::data(render::job(&self.caller, job).await?)))
    }

    async fn outcome(&self, id: &JobId, limit: Duration) -> Result<Response> {
        let report = waiting::until_ended(&self.caller, id, limit).await?;
        let job = render::job(&self.caller, report).await?;
        Ok(match (job.result, job.http_status, job.error) {
            (Some(body), Some(status), _) => {
                (StatusCode::from_u16(status.try_into()?)?, Json(body)).into_response()
            }
            (_, _, Some(failure)) => Error::from(failure).into_response(),
            _ if job.finished_at.is_some() => {
                let message = "The job has succeeded, but what it made has been deleted since.";
                Error::from(Failure::new(Code::NotFound, message)).into_response()
            }
            _ => (location(id), Error::from(waiting::still_running(id))).into_response(),
        })
    }
}

/// Whether the request that has stored an upload for the job `id` was refused or replayed.
pub fn is_upload_unused(id: &JobId, recorded: &Result<Receipt>) -> bool {
    match recorded {
        Ok(receipt) => receipt.job_id.as_ref() != Some(id),
        // After any other error the job may have been recorded. The scheduler cleans up if it was not.
        Err(error) => error.0.is::<Failure>(),
    }
}

fn location(job: &JobId) -> [(axum::http::HeaderName, String); 1] {
    [(LOCATION, format!("/v1/jobs/{job}"))]
}
