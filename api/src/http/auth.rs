//! Authenticates a request by its token.

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use axum::http::request::Parts;
use berm_core::accounts::audit::Action;
use berm_core::accounts::tokens::{self, StoredToken};
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_core::engine::scope::Scope;
use berm_types::e2b;
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use sqlx::Postgres;
use sqlx::pool::PoolConnection;

use super::path::text_parameter;
use super::reply::{Error, Result};
use super::revocation::{self, Revocation};
use super::surface::Surface;
use crate::state::Api;

/// An authenticated client. Extracting it rejects a request without a valid token.
pub struct Caller {
    pub api: Api,
    pub token: StoredToken,
    pub revocation: Revocation,
    /// The request, as the audit log records it if it is a mutation.
    pub action: Action,
}

impl Caller {
    pub fn scope(&self) -> &Scope {
        &self.token.scope
    }

    /// Finds the sandbox of an App or Environment within the token's scope.
    pub async fn sandbox(&self, owner: &str) -> Result<Sandbox> {
        Ok(sandboxes::find(&mut *self.db().await?, self.scope(), owner).await?)
    }

    /// Fails if the token is confined to a Project or an App. `action` completes the error message.
    pub fn require_account_scope(&self, action: &str) -> Result<&AccountId> {
        match self.scope() {
            Scope { account_id, within: None } => Ok(account_id),
            _ => {
                Err(Failure::new(Code::NotFound, format!("Only a token for the whole account {action}."))
                    .into())
            }
        }
    }

    /// Fails unless the token is an operator's. `action` completes the error message.
    pub fn require_operator(&self, action: &str) -> Result<()> {
        if self.token.operator {
            return Ok(());
        }
        Err(Failure::new(Code::NotFound, format!("Only an operator's token {action}.")).into())
    }

    pub async fn db(&self) -> Result<PoolConnection<Postgres>> {
        Ok(self.api.pool.acquire().await?)
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret)
}

/// Reads a token from the subprotocol `bearer.<token>`. A browser can set no other header on a WebSocket.
fn websocket_token(headers: &HeaderMap) -> Option<&str> {
    let protocols = headers.get(SEC_WEBSOCKET_PROTOCOL)?.to_str().ok()?;
    protocols.split(',').find_map(|protocol| protocol.trim().strip_prefix("bearer."))
}

/// Reads the token from where the route's clients send it.
fn secret_of(parts: &Parts) -> Result<String, Failure> {
    let missing =
        |header| Failure::new(Code::Unauthenticated, format!("Send a token in the header `{header}`."));
    if Surface::of(parts.uri.path()) == Surface::E2bControl {
        let api_key = parts.headers.get("x-api-key").and_then(|value| value.to_str().ok());
        let api_key = api_key.ok_or_else(|| missing("X-API-KEY"))?;
        return Ok(e2b::token_of(api_key).unwrap_or_else(|| api_key.into()));
    }
    let secret = bearer_token(&parts.headers).or_else(|| websocket_token(&parts.headers));
    Ok(secret.ok_or_else(|| missing("Authorization: Bearer <token>"))?.into())
}

impl FromRequestParts<Api> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        let secret = secret_of(parts)?;
        let token = tokens::authenticate(&api.pool, secret.trim()).await?.ok_or_else(revocation::failure)?;
        let revocation = parts.extensions.get::<Revocation>().cloned().unwrap_or_default();
        revocation.watch(&api.pool, &token.id);
        api.fairness.admit(&api.pool, &token).await?;
        let target = Some(text_parameter(parts, 0)).filter(|id| !id.is_empty());
        let action = Action::of_request(&token, parts.method.as_str(), parts.uri.path(), target);
        Ok(Self { api: api.clone(), token, revocation, action })
    }
}
