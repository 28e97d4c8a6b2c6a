//! Who calls an agent route, and how such a call reaches the sandbox.

use axum::extract::{FromRequestParts, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berm_core::accounts::audit::Action;
use berm_core::accounts::tokens;
use berm_core::engine::sandboxes::Sandbox;
use berm_core::environments::e2b::grants::Grant;
use berm_core::environments::e2b::{self, E2bSandbox};
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::work::Work;
use berm_core::workflows::{cancel, reports};
use berm_protocol::filesystem::{Entry, Inspection, PathChange};
use berm_protocol::rpc::Operation;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use berm_types::jobs::JobStatus;
use serde::Deserialize;
use sqlx::PgConnection;

use super::sandbox_tokens::TokenKind;
use super::signatures::SignedRequest;
use super::{ID_HEADER, lifecycle};
use crate::http::check::{self, Check, Checked};
use crate::http::input::Query;
use crate::http::reply::{Error, Result};
use crate::http::revocation::{self, Revocation};
use crate::jobs::admission::{self, Client};
use crate::jobs::waiting;
use crate::rpc::{self, Callee, ReplyStream};
use crate::state::Api;

/// The longest path that Linux takes, in bytes.
const PATH_LIMIT: usize = 4096;

/// A client that has access to one running sandbox. Extracting it resumes a sandbox that has `autoResume`.
pub struct AgentCaller {
    pub api: Api,
    pub sandbox: E2bSandbox,
    /// The user in the sandbox that the client acts as. The client may name any user.
    pub user: String,
    /// The request, as the audit log records it if it is a mutation.
    pub action: Action,
    callee: Callee,
}

impl FromRequestParts<Api> for AgentCaller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        let grant = grant_by_access_token(api, &parts.headers)?;
        Self::admit(api, parts, grant, basic_user(&parts.headers)?).await
    }
}

impl AgentCaller {
    async fn admit(api: &Api, parts: &Parts, grant: Grant, user: Option<String>) -> Result<Self> {
        user.as_deref().map_or(Ok(()), check::user)?;
        let token =
            tokens::authenticate_derived(&api.pool, &grant.token).await?.ok_or_else(revocation::failure)?;
        api.fairness.admit(&api.pool, &token).await?;
        if let Some(revocation) = parts.extensions.get::<Revocation>() {
            revocation.watch(&api.pool, &grant.token);
        }
        let sandbox = find_sandbox(api, &grant.sandbox).await?;
        lifecycle::resume_on_demand(api, &sandbox).await.map_err(as_not_running)?;
        let user = user.or(sandbox.default_user.clone()).unwrap_or("root".into());
        let environment = sandbox.environment_id.to_string();
        let action = Action::of_request(&token, parts.method.as_str(), parts.uri.path(), Some(environment));
        Ok(Self { api: api.clone(), callee: Callee::of_e2b(&sandbox), sandbox, user, action })
    }

    pub async fn call(&self, operation: Operation) -> Result<ReplyStream> {
        rpc::call(&self.api, &self.callee, operation).await.map_err(as_not_running)
    }

    pub async fn inspect(&self, inspection: Inspection) -> Result<ReplyStream> {
        self.call(Operation::Inspect { user: self.user.clone(), inspection }).await
    }

    /// Records a job. `prepare` adds the job's other rows, in the same transaction.
    pub async fn submit(
        &self,
        job: &JobId,
        work: &Work,
        prepare: impl AsyncFnOnce(&mut PgConnection, &Sandbox) -> anyhow::Result<()>,
    ) -> Result<()> {
        self.api.fairness.take_slot(&self.sandbox.account_id).await?;
        let mut db = self.api.pool.begin().await?;
        self.action.record(&mut db, None, Some(job)).await?;
        let sandbox = self.callee.lock(&mut db).await.map_err(as_not_running)?;
        prepare(&mut db, &sandbox).await?;
        admission::submit(&mut db, &sandbox, job, work, Client::Waits).await?;
        Ok(db.commit().await?)
    }

    /// Cancels the job if it is still queued. Returns whether the job has ended without succeeding.
    pub async fn withdraw(&self, job: &JobId) -> Result<bool> {
        let mut db = self.api.pool.begin().await?;
        cancel::cancel(&mut db, &self.callee.scope, job).await?;
        let status = reports::get(&mut db, &self.callee.scope, job).await?.status;
        db.commit().await?;
        Ok(matches!(status, JobStatus::Cancelled | JobStatus::Failed))
    }

    pub async fn until_succeeded(&self, job: &JobId, work: &Work) -> Result<Outcome> {
        let ended = waiting::until_succeeded(&self.api, &self.callee.scope, job, work.allowed_time()).await;
        match ended.map_err(|error| Error(error).into_failure()) {
            // Killing a sandbox cancels its jobs.
            Err(failure) if failure.code == Code::Cancelled => {
                find_sandbox(&self.api, &self.sandbox.id).await?;
                Err(failure.into())
            }
            ended => Ok(ended?),
        }
    }

    /// Makes the change as the job `job`, and returns the files and folders that it has made.
    pub async fn change_paths(&self, job: &JobId, change: PathChange) -> Result<Vec<Entry>> {
        let work = Work::ChangePaths { user: self.user.clone(), change };
        self.submit(job, &work, async |_, _| Ok(())).await?;
        match self.until_succeeded(job, &work).await? {
            Outcome::Entries(entries) => Ok(entries),
            _ => Err(anyhow::anyhow!("a change of paths has no entries").into()),
        }
    }
}

/// An [`AgentCaller`] of `/files`, which also takes a signed URL.
pub struct FileCaller {
    pub caller: AgentCaller,
    pub path: Option<String>,
}

#[derive(Deserialize)]
struct FileQuery {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl Check for FileQuery {
    fn check(&self) -> Checked {
        self.path.iter().try_for_each(|path| check_path("path", path))
    }
}

impl FromRequestParts<Api> for FileCaller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        let Query::<FileQuery>(query) = Query::from_request_parts(parts, api).await?;
        let grant = match &query.signature {
            Some(signature) => {
                let request = SignedRequest {
                    path: query.path.as_deref().unwrap_or_default(),
                    user: query.username.as_deref().unwrap_or_default(),
                    operation: if parts.method == Method::POST { "write" } else { "read" },
                    expiration: query.signature_expiration,
                    signature,
                };
                request.find_grant(api, sandbox_id(&parts.headers).ok()).await?
            }
            None => grant_by_access_token(api, &parts.headers)?,
        };
        Ok(Self { caller: AgentCaller::admit(api, parts, grant, query.username).await?, path: query.path })
    }
}

/// Needs no token, and never resumes the sandbox.
pub async fn health(State(api): State<Api>, headers: HeaderMap) -> Result<StatusCode> {
    if find_sandbox(&api, sandbox_id(&headers)?).await?.is_paused() {
        return Err(rpc::not_running().into());
    }
    Ok(StatusCode::NO_CONTENT)
}

pub fn check_path(field: &str, path: &str) -> Checked {
    check::require(path.len() <= PATH_LIMIT, field, format!("must take at most {PATH_LIMIT} bytes"))?;
    check::require(!path.contains('\0'), field, "must not hold a NUL character")
}

async fn find_sandbox(api: &Api, id: &str) -> Result<E2bSandbox> {
    Ok(e2b::find_in_any_account(&mut *api.pool.acquire().await?, id).await?.ok_or_else(rpc::not_running)?)
}

/// On an agent route, "not found" is about a file or a process. So a sandbox that was killed during the call
/// must get another code.
fn as_not_running(error: Error) -> Error {
    let is_gone = error.0.downcast_ref::<Failure>().is_some_and(|failure| failure.code == Code::NotFound);
    if is_gone { rpc::not_running().into() } else { error }
}

fn sandbox_id(headers: &HeaderMap) -> Result<&str, Failure> {
    let id = headers.get(ID_HEADER).and_then(|value| value.to_str().ok());
    id.ok_or_else(|| Failure::invalid("Name the sandbox in the header `E2b-Sandbox-Id`."))
}

fn grant_by_access_token(api: &Api, headers: &HeaderMap) -> Result<Grant> {
    if !headers.contains_key(TokenKind::Access.header()) {
        let message = "Send the sandbox's access token in the header `X-Access-Token`.";
        return Err(Failure::new(Code::Unauthenticated, message).into());
    }
    let sandbox = sandbox_id(headers)?;
    // With a wrong token, a sandbox that exists looks like one that does not.
    let token = TokenKind::Access.verify(api, sandbox, headers).ok_or_else(rpc::not_running)?;
    Ok(Grant { sandbox: sandbox.into(), token })
}

/// The name in `Authorization: Basic`. It selects a user, and proves nothing.
fn basic_user(headers: &HeaderMap) -> Result<Option<String>, Failure> {
    let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let Some(encoded) = value.and_then(|value| value.strip_prefix("Basic ")) else { return Ok(None) };
    let decoded = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let decoded = decoded.ok_or_else(|| Failure::invalid("`Authorization` must hold `name:` in base64."))?;
    Ok(decoded.split(':').next().filter(|name| !name.is_empty()).map(String::from))
}
