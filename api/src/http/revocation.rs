//! Closes a revoked or expired token's waiting requests, streams, terminals and preview traffic. Each request polls
//! Postgres itself, so revocation works across API processes.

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

/// Watches one request's token for as long as any clone of this value lives.
#[derive(Clone, Default)]
pub struct Revocation {
    revoked: CancellationToken,
    watcher: Arc<OnceLock<AbortOnDropHandle<()>>>,
}

pub fn failure() -> Failure {
    Failure::new(Code::Unauthenticated, "The token is unknown, revoked or expired.")
}

impl Revocation {
    /// Call once the request's token is known.
    pub fn watch(&self, pool: &PgPool, token: &TokenId) {
        let (pool, token, revoked) = (pool.clone(), token.clone(), self.revoked.clone());
        let watching = async move {
            loop {
                tokio::time::sleep(CHECK_EVERY).await;
                // Errors are ignored: nothing can be revoked while Postgres is unreachable.
                if let Ok(false) = tokens::is_valid(&pool, &token).await {
                    return revoked.cancel();
                }
            }
        };
        self.watcher.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(watching)));
    }

    /// False for a request without a token.
    pub fn is_watching(&self) -> bool {
        self.watcher.get().is_some()
    }

    /// Resolves when the token is revoked.
    pub async fn revoked(&self) {
        self.revoked.cancelled().await;
    }

    /// Runs `work`, and drops it if the token is revoked first.
    pub async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            () = self.revoked() => Err(failure()),
            done = work => Ok(done),
        }
    }

    /// Aborts the body with an error on revocation, so that a client cannot mistake it for complete.
    pub fn guard_body(self, body: Body) -> Body {
        let chunks = stream::try_unfold((self, body.into_data_stream()), async |(revocation, mut chunks)| {
            let chunk = revocation.guard(chunks.next()).await?.transpose()?;
            anyhow::Ok(chunk.map(|chunk| (chunk, (revocation, chunks))))
        });
        Body::from_stream(chunks)
    }
}

/// Middleware that ends a request when its token is revoked. Extracting [`crate::http::auth::Caller`] starts
/// the watch.
pub async fn enforce(mut request: Request, next: Next) -> Response {
    let revocation = Revocation::default();
    request.extensions_mut().insert(revocation.clone());
    match revocation.guard(next.run(request)).await {
        Ok(response) if response.body().size_hint().exact().is_some() => response,
        Ok(streaming) => streaming.map(|body| revocation.guard_body(body)),
        Err(failure) => Error::from(failure).into_response(),
    }
}
