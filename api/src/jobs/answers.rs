//! Recording a mutation's job, and answering for it.

use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::http::header::LOCATION;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes;
use berm_core::workflows::work::Work;
use berm_storage::Object;
use berm_types::envelopes::Deleted;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use sqlx::PgConnection;

use super::{admission, render, waiting};
use crate::http::idempotency::{KEY_HEADER, Mutation};
use crate::http::reply::{self, Error, Result};

impl<T> Mutation<T> {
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
        self.delete_upload_if_unused(&id, &receipt).await;
        Ok(self.await_job(&receipt?, &work).await)
    }

    /// Call after trying to record the job `id`. Its upload is of no use if the request was refused or replayed.
    pub async fn delete_upload_if_unused(&self, id: &JobId, recorded: &Result<Receipt>) {
        let is_unused = match recorded {
            Ok(receipt) => receipt.job_id.as_ref() != Some(id),
            // After any other error the job may have been recorded. The scheduler cleans up if it was not.
            Err(error) => error.0.is::<Failure>(),
        };
        if is_unused {
            self.caller.api.store.delete(&Object::upload(id)).await.ok();
        }
    }

    async fn record_job(&self, id: &JobId, owner: &str, work: &Work) -> Result<Receipt> {
        let record = async |db: &mut PgConnection| {
            let sandbox = sandboxes::find_and_lock(db, self.caller.scope(), owner).await?;
            Ok(admission::submit(db, &sandbox, id, work, !self.respond_async).await?)
        };
        self.once(Receipt { job_id: Some(id.clone()), resource_id: None }, record).await
    }

    async fn await_job(&self, receipt: &Receipt, work: &Work) -> Response {
        self.answer_with_job(receipt, self.caller.api.settings.wait() + work.own_time()).await
    }

    /// Answers with the outcome of the receipt's job, after waiting up to `limit` for it.
    pub async fn answer_with_job(&self, receipt: &Receipt, limit: Duration) -> Response {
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
        Ok((StatusCode::ACCEPTED, location(id), applied, reply::data(render::job(&self.caller, job).await?)))
    }

    async fn outcome(&self, id: &JobId, limit: Duration) -> Result<Response> {
        let job = render::job(&self.caller, waiting::until_ended(&self.caller, id, limit).await?).await?;
        Ok(match (job.result, job.http_status, job.error) {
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
