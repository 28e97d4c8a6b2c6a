//! Managing tokens requires a token for the whole account. These routes never create an operator token.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::accounts::projects;
use berm_core::accounts::tokens::{self, StoredToken};
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes;
use berm_core::engine::scope::Scope;
use berm_types::accounts::{NewToken, TOKEN_LIFETIME_LIMIT_SECONDS, Token};
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::id::TokenId;
use sqlx::PgConnection;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

const ACTION: &str = "manages tokens";

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_token, list_tokens)).routes(routes!(get_token, revoke_token))
}

impl Check for NewToken {
    fn check(&self) -> Checked {
        check::require(self.project_id.is_none() || self.app_id.is_none(), "projectId", "excludes `appId`")?;
        check::within("expiresInSeconds", self.expires_in_seconds, 1..=TOKEN_LIFETIME_LIMIT_SECONDS)?;
        check::line("name", &self.name, 100)
    }
}

fn without_secret(stored: StoredToken) -> Token {
    Token {
        id: stored.id,
        name: stored.name,
        project_id: stored.scope.narrowed_to(),
        app_id: stored.scope.narrowed_to(),
        operator: stored.operator,
        created_at: stored.created_at,
        created_by: stored.created_by,
        expires_at: stored.expires_at,
        last_used_at: stored.last_used_at,
        token: None,
    }
}

async fn read(caller: &Caller, id: &TokenId) -> Result<Token> {
    let account = caller.require_account_scope(ACTION)?;
    Ok(without_secret(tokens::get(&mut *caller.db().await?, Some(account), id).await?))
}

/// Create a token for the account, a Project or an App
#[utoipa::path(post, path = "/v1/tokens", tag = "Accounts", request_body = NewToken, responses((status = 201, body = Data<Token>)))]
async fn create_token(request: Mutation<NewToken>) -> Result<Response> {
    let caller = &request.caller;
    let body = &request.body;
    let id = TokenId::random();
    // The secret value. It stays `None` when the request is a replay.
    let mut token = None;
    let account_id = caller.require_account_scope(ACTION)?.clone();
    let record = async |db: &mut PgConnection| {
        let within = match (&body.project_id, &body.app_id) {
            (Some(project), _) => Some(projects::get(db, caller.scope(), project).await?.id.to_string()),
            (_, Some(app)) => {
                Some(sandboxes::find_and_lock(db, caller.scope(), app.as_str()).await?.owner_id)
            }
            _ => None,
        };
        let new_token = tokens::NewToken {
            id: &id,
            scope: &Scope { account_id, within },
            name: &body.name,
            operator: false,
            maker: Some(&caller.token),
            lifetime_seconds: body.expires_in_seconds,
        };
        token = Some(tokens::create(db, new_token).await?);
        Ok(())
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    let created = async {
        Ok((StatusCode::CREATED, reply::data(Token { token, ..read(caller, &receipt.resource()?).await? })))
    };
    Ok(request.respond(&receipt, created).await)
}

/// List tokens, without their values
#[utoipa::path(get, path = "/v1/tokens", tag = "Accounts", params(Paging), responses((status = 200, body = List<Token>)))]
async fn list_tokens(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<List<Token>>> {
    Ok(reply::list(
        tokens::list(&caller.api.pool, Some(caller.require_account_scope(ACTION)?), paging.window())
            .await?
            .map(without_secret),
    ))
}

/// Read a token, without its value
#[utoipa::path(get, path = "/v1/tokens/{id}", tag = "Accounts", responses((status = 200, body = Data<Token>)))]
async fn get_token(caller: Caller, Id(id): Id<TokenId>, _: Query<NoFields>) -> Result<Json<Data<Token>>> {
    read(&caller, &id).await.map(reply::data)
}

/// Revoke a token
#[utoipa::path(delete, path = "/v1/tokens/{id}", tag = "Accounts", responses((status = 200, body = Data<Deleted>)))]
async fn revoke_token(Id(id): Id<TokenId>, request: Mutation) -> Result<Response> {
    let account = request.caller.require_account_scope(ACTION)?;
    let record = async |db: &mut PgConnection| {
        let token = tokens::get(db, Some(account), &id).await?;
        if token.operator {
            request.caller.require_operator("revokes an operator's")?;
        }
        Ok(tokens::revoke(db, &token).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    Ok(request.respond_deleted(&receipt).await)
}
