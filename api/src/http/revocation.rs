//! Ends what a token has open once the token is revoked: requests that wait, streams, terminals and the
//! traffic of its preview links. Each asks Postgres by itself, so this holds on every API process.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berm_core::accounts::tokens;
use berm_types::failure::{Code, Failure};
use berm_types::id::TokenId;
use futures::{StreamExt, stream};
use sqlx::PgPool;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::reply::Error;

const CHECK_EVERY: Duration = Duration::from_secs(2);

/// Belongs to one request. Its token is watched for as long as a clone of this lives.
#[derive(Clone, Default)]
pub struct Revocation {
    revoked: CancellationToken,
    watcher: Arc<OnceLock<AbortOnDropHandle<()>>>,
}

pub fn failure() -> Failure {
    Failure::new(Code::Unauthenticated, "The token is unknown or revoked.")
}

impl Revocation {
    /// Call once the request's token is known.
    pub fn watch(&self, pool: &PgPool, token: &TokenId) {
        let (pool, token, revoked) = (pool.clone(), token.clone(), self.revoked.clone());
        let watching = async move {
            loop {
                tokio::time::sleep(CHECK_EVERY).await;
                // While Postgres is away, nothing can be revoked either.
                if let Ok(false) = tokens::exists(&pool, &token).await {
                    return revoked.cancel();
                }
            }
        };
        self.watcher.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(watching)));
    }

    pub async fn happened(&self) {
        self.revoked.cancelled().await;
    }

    /// Gives up `work` if the token is revoked first.
    pub async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            () = self.happened() => Err(failure()),
            done = work => Ok(done),
        }
    }

    /// Breaks the body off with an error, so that no client takes it for whole.
    pub fn guard_body(self, body: Body) -> Body {
        let pieces = stream::try_unfold((self, body.into_data_stream()), async |(revocation, mut pieces)| {
            let piece = revocation.guard(pieces.next()).await?.transpose()?;
            anyhow::Ok(piece.map(|piece| (piece, (revocation, pieces))))
        });
        Body::from_stream(pieces)
    }
}

/// Middleware. [`crate::http::auth::Caller`] starts the watch.
pub async fn enforce(mut request: Request, next: Next) -> Response {
    let revocation = Revocation::default();
    request.extensions_mut().insert(revocation.clone());
    match revocation.guard(next.run(request)).await {
        Ok(response) if response.body().size_hint().exact().is_some() => response,
        Ok(streaming) => streaming.map(|body| revocation.guard_body(body)),
        Err(failure) => Error::from(failure).into_response(),
    }
}
