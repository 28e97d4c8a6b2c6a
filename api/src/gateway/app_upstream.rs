//! Connects to an App's server. Wakes the sandbox and starts the server first if necessary.

use std::time::Duration;

use berm_core::apps::servers::{self, Serve, ServerLookup, Site};
use berm_core::engine::sandboxes;
use berm_core::engine::scope::Scope;
use berm_core::workflows::work::Work;
use berm_net::rpc::Connection;
use berm_protocol::agent::{Reply, SERVER_PORT};
use berm_protocol::rpc::{Call, Operation};
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use tokio::time::{Instant, sleep};

use super::AppAddress;
use crate::backoff::Backoff;
use crate::http::reply::Result;
use crate::jobs::{admission, waiting};
use crate::rpc::ReplyStream;
use crate::state::Api;

pub async fn find(api: &Api, address: &AppAddress) -> Result<Site> {
    let site = servers::find(&mut *api.pool.acquire().await?, &address.slug, address.stage).await?;
    Ok(site.ok_or(Failure::new(Code::NotFound, "No App is published at this address."))?)
}

pub async fn connect(api: &Api, address: &AppAddress, mut site: Site) -> Result<Connection> {
    let deadline = Instant::now() + api.settings.wait();
    let mut backoff = Backoff::default();
    while Instant::now() < deadline && !api.shutdown.is_cancelled() {
        let lookup =
            servers::touch_and_locate(&mut *api.pool.acquire().await?, &site.sandbox_id, &address.host)
                .await?;
        let start_job = match try_connect(api, &site, &lookup).await? {
            Attempt::Connected(connection) => return Ok(*connection),
            Attempt::ServerDown => find_or_submit_serve(api, address, &site, &lookup).await?,
            Attempt::NotNow => None,
        };
        match start_job {
            Some(id) => {
                let scope = Scope::of(&site.account_id);
                let job = waiting::until_ended_in_scope(api, &scope, &id, Duration::from_secs(1)).await?;
                if let Some(failure) = job.error
                    && failure.code != Code::Cancelled
                {
                    return Err(failure.into());
                }
            }
            None => sleep(backoff.next()).await,
        }

        // Meanwhile another deployment may have gone live, or another App may have taken the slug.
        let current = find(api, address).await?;
        if current.app_id != site.app_id {
            return Err(Failure::not_found("App").into());
        }
        site = current;
    }
    Err(Failure::new(Code::RequestTimeout, "The App's server did not become ready in time. Try again.")
        .into())
}

enum Attempt {
    Connected(Box<Connection>),
    /// The server, and perhaps its sandbox, must be started.
    ServerDown,
    /// The worker is unreachable or cannot serve the sandbox, or a new deployment is taking over the data.
    NotNow,
}

async fn try_connect(api: &Api, site: &Site, lookup: &ServerLookup) -> Result<Attempt> {
    if lookup.is_held {
        return Ok(Attempt::NotNow);
    }
    let Some(worker) = &lookup.address else { return Ok(Attempt::ServerDown) };
    let call = Call { sandbox: site.sandbox_id.clone(), operation: Operation::Connect };
    let Some(mut replies) = ReplyStream::open_and_wait(api, worker, &call).await? else {
        return Ok(Attempt::NotNow);
    };
    match replies.next().await? {
        Reply::Ready => Ok(Attempt::Connected(Box::new(replies.connection))),
        Reply::Server { running: false, .. } => Ok(Attempt::ServerDown),
        _ => {
            let message =
                format!("The server runs, but does not listen on port {SERVER_PORT}. See the App's logs.");
            Err(Failure::new(Code::ServerFailed, message).into())
        }
    }
}

/// Finds or submits a job that starts the server. Returns `None` if the sandbox was deleted.
async fn find_or_submit_serve(
    api: &Api,
    address: &AppAddress,
    site: &Site,
    lookup: &ServerLookup,
) -> Result<Option<JobId>> {
    let mut db = api.pool.begin().await?;
    let Some(sandbox) = sandboxes::lock(&mut db, &site.sandbox_id).await? else { return Ok(None) };
    if let Some(job) = servers::start_since(&mut db, &sandbox, lookup).await? {
        return Ok(Some(job));
    }
    admission::require_retry_due(&sandbox)?;
    servers::require_startable(&mut db, &sandbox).await?;
    let id = JobId::random();
    let work = Work::Serve(Serve { host: address.host.clone(), restart: false, for_visitor: true });
    admission::submit(&mut db, &sandbox, &id, &work, admission::Client::Waits).await?;
    db.commit().await?;
    Ok(Some(id))
}
