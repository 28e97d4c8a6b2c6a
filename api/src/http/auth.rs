//! Who is asking.

use axum::extract::FromRequestParts;
use axum::http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use axum::http::request::Parts;
use berm_core::accounts::tokens::{self, StoredToken};
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_core::engine::scope::Scope;
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use sqlx::Postgres;
use sqlx::pool::PoolConnection;

use super::reply::{Error, Result};
use super::revocation::{self, Revocation};
use crate::state::Api;

pub struct Caller {
    pub api: Api,
    pub token: StoredToken,
    pub revocation: Revocation,
}

impl Caller {
    pub fn scope(&self) -> &Scope {
        &self.token.scope
    }

    /// The sandbox of an App or Environment, if the token reaches that.
    pub async fn sandbox(&self, owner: &str) -> Result<Sandbox> {
        Ok(sandboxes::find(&mut *self.db().await?, self.scope(), owner).await?)
    }

    pub fn whole_account(&self, deed: &str) -> Result<&AccountId> {
        match self.scope() {
            Scope { account_id, within: None } => Ok(account_id),
            _ => {
                Err(Failure::new(Code::NotFound, format!("Only a token for the whole account {deed}."))
                    .into())
            }
        }
    }

    pub fn require_operator(&self, deed: &str) -> Result<()> {
        match self.token.operator {
            true => Ok(()),
            false => Err(Failure::new(Code::NotFound, format!("Only an operator's token {deed}.")).into()),
        }
    }

    pub async fn db(&self) -> Result<PoolConnection<Postgres>> {
        Ok(self.api.pool.acquire().await?)
    }
}

impl FromRequestParts<Api> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        let refuse = |message| Failure::new(Code::Unauthenticated, message);
        let header = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given =
            header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, secret)| secret);
        // A browser can set no header on a WebSocket but this one.
        let protocols = parts.headers.get(SEC_WEBSOCKET_PROTOCOL).and_then(|value| value.to_str().ok());
        let offered = || protocols?.split(',').find_map(|protocol| protocol.trim().strip_prefix("bearer."));
        let secret = given
            .or_else(offered)
            .ok_or_else(|| refuse("Send a token in the header `Authorization: Bearer <token>`."))?;
        let token = tokens::authenticate(&api.pool, secret.trim()).await?.ok_or_else(revocation::failure)?;
        let revocation = parts.extensions.get::<Revocation>().cloned().unwrap_or_default();
        revocation.watch(&api.pool, &token.id);
        Ok(Self { api: api.clone(), token, revocation })
    }
}
