//! Answers the API's calls: file reads, Git queries, traffic, terminals, and the input and output of
//! processes. None of these is a job, and none waits for one.

mod endpoints;
mod guest_handle;
mod relay;
mod server;

use std::time::Duration;

use anyhow::Result;
use berm_protocol::agent::Reply;
use berm_protocol::files::RefusalKind;
use berm_protocol::link::Channel;
use tokio::time::timeout;

pub use self::endpoints::Endpoints;
pub use self::guest_handle::GuestHandle;
pub use self::server::serve;

/// A client that reads nothing for this long is dropped, so that it cannot keep a sandbox awake.
const SEND_LIMIT: Duration = Duration::from_secs(60);

/// What to do with a connection once its call has been answered.
#[derive(PartialEq)]
enum ConnectionAction {
    /// The call has had its last reply, and the connection can carry another call.
    Reuse,
    /// Closing the connection tells the API that the call was cut short.
    Close,
}

async fn send(channel: &mut Channel, reply: Reply) -> Result<()> {
    timeout(SEND_LIMIT, channel.send(&reply)).await?
}

/// For a call during which the API sends nothing. Whatever arrives then means that the API has hung up.
async fn hung_up(caller: &mut Channel) {
    caller.receive::<()>().await.ok();
}

async fn refuse_too_many_connections(caller: &mut Channel, message: String) -> Result<ConnectionAction> {
    send(caller, Reply::Refused(RefusalKind::TooManyConnections.because(message))).await?;
    Ok(ConnectionAction::Close)
}
