//! Waits until a server that was just started can take traffic. A preview is ready once it listens.
//! Production must also answer `GET /` without a server error.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berm_core::apps::servers;
use berm_core::engine::jobs::Job;
use berm_net::forwarding;
use berm_protocol::agent::SERVER_PORT;
use berm_protocol::link::Channel;
use berm_types::apps::Stage;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::StatusCode;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::agent::NotListening;
use crate::jobs::context::JobContext;

const PROBE_EVERY: Duration = Duration::from_millis(50);
/// For reading the rest of a probe's response, so that the server sees no reset.
const FINISH_LIMIT: Duration = Duration::from_secs(1);

/// The furthest that the server has got.
enum Progress {
    NotListening,
    Listening,
    Answered(StatusCode),
}

pub async fn wait(cx: &JobContext<'_>, job: &Job, host: &str) -> Result<()> {
    let seconds = cx.host.settings.server_seconds;
    let kill_switch = &cx.state.kill_switch;
    let mut progress = Progress::NotListening;
    let probed = tokio::select! {
        probed = cx.host.lease.timeout(Duration::from_secs(seconds), probe_until_ready(cx, host, &mut progress)) => probed,
        () = kill_switch.triggered(cx.host, job) => return Err(kill_switch.cause(job).into()),
    };
    let fault = match progress {
        Progress::NotListening => format!("nothing listens on port {SERVER_PORT}"),
        Progress::Listening => "it does not answer `GET /`".into(),
        Progress::Answered(status) => format!("it answers `GET /` with {status}"),
    };
    probed.with_context(|| format!("The server was not ready after {seconds} s: {fault}."))?
}

async fn probe_until_ready(cx: &JobContext<'_>, host: &str, progress: &mut Progress) -> Result<()> {
    let agent = &cx.guest.agent;
    loop {
        match agent.probe_server().await? {
            Err(NotListening { server_is_running }) => {
                ensure!(server_is_running, "The server exited before it was ready.")
            }
            Ok(()) if servers::stage_of(cx.sandbox) == Stage::Preview => return Ok(()),
            Ok(()) => {
                if let Progress::NotListening = progress {
                    *progress = Progress::Listening;
                }
                if let Ok(connection) = agent.connect(SERVER_PORT).await?
                    && let Ok(status) = get_root(connection, host).await
                {
                    if !status.is_server_error() {
                        return Ok(());
                    }
                    *progress = Progress::Answered(status);
                }
            }
        }
        sleep(PROBE_EVERY).await;
    }
}

async fn get_root(connection: Channel, host: &str) -> Result<StatusCode> {
    let (mut sender, connection) = forwarding::connect(connection).await?;
    let connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = hyper::Request::get("/").header(hyper::header::HOST, host).body(Empty::<Bytes>::new())?;
    let (head, mut body) = sender.send_request(request).await?.into_parts();

    let finishing = async {
        while let Some(Ok(_)) = body.frame().await {}
        drop(sender);
        connection.await
    };
    timeout(FINISH_LIMIT, finishing).await.ok();
    Ok(head.status)
}
