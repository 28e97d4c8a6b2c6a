//! Getting a connection to an App's server, after waking its sandbox and starting it if need be.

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

use super::Address;
use crate::backoff::Backoff;
use crate::http::reply::Result;
use crate::jobs::{admission, waiting};
use crate::rpc::Answers;
use crate::state::Api;

pub async fn find(api: &Api, address: &Address) -> Result<Site> {
    let site = servers::find(&mut *api.pool.acquire().await?, &address.slug, address.stage).await?;
    Ok(site.ok_or(Failure::new(Code::NotFound, "No App is published at this address."))?)
}

pub async fn connect(api: &Api, address: &Address, mut site: Site) -> Result<Connection> {
    let (deadline, mut backoff) = (Instant::now() + api.settings.wait(), Backoff::default());
    while Instant::now() < deadline && !api.shutdown.is_cancelled() {
        let lookup =
            servers::touch_and_locate(&mut *api.pool.acquire().await?, &site.sandbox_id, &address.host)
                .await?;
        let is_down = match &lookup.address {
            None => true,
            Some(worker) => match Answers::begun(
                api,
                worker,
                &Call { sandbox: site.sandbox_id.clone(), operation: Operation::Connect },
            )
            .await?
            {
                None => false,
                Some(mut answers) => match answers.next().await? {
                    Reply::Ready => return Ok(answers.channel),
                    Reply::Server { running: false, .. } => true,
                    _ => return Err(Failure::new(
                        Code::ServerFailed,
                        format!(
                            "The server runs, but does not listen on port {SERVER_PORT}. See the App's logs."
                        ),
                    )
                    .into()),
                },
            },
        };
        match if is_down { ask_to_serve(api, address, &site, &lookup).await? } else { None } {
            Some(job) => {
                let job = waiting::in_scope(api, &Scope::of(&site.account_id), &job, Duration::from_secs(1))
                    .await?;
                job.error.filter(|failure| failure.code != Code::Cancelled).map_or(Ok(()), Err)?;
            }
            None => sleep(backoff.next()).await,
        }
        // Another deployment may be live by now, or another App have the slug.
        let (app, current) = (site.app_id, find(api, address).await?);
        site = Some(current).filter(|site| site.app_id == app).ok_or(Failure::not_found("App"))?;
    }
    Err(Failure::new(Code::RequestTimeout, "The App's server did not become ready in time. Try again.")
        .into())
}

/// The job that will leave the server running, unless its sandbox is gone.
async fn ask_to_serve(
    api: &Api,
    address: &Address,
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
    let (id, work) = (
        JobId::random(),
        Work::Serve(Serve { host: address.host.clone(), restart: false, for_visitor: true }),
    );
    admission::submit(&mut db, &sandbox, &id, &work, true).await?;
    db.commit().await?;
    Ok(Some(id))
}
