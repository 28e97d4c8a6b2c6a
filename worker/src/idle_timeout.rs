//! Tells when a relayed connection has carried nothing for too long.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use berm_protocol::link::Duplex;
use tokio_util::io::{InspectReader, InspectWriter};

/// How often traffic is checked. Also the idle limit once the peer has closed its side, because such a peer
/// has usually gone altogether.
const TICK: Duration = Duration::from_secs(30);

struct Activity {
    /// Whether any bytes passed since the last check.
    saw_traffic: AtomicBool,
    peer_closed: AtomicBool,
}

/// Returns the wrapped stream, and a future that resolves once the stream has been idle for `limit`, or up
/// to [`TICK`] more.
pub fn watch(stream: impl Duplex, limit: Duration) -> (impl Duplex, impl Future<Output = ()>) {
    let activity =
        Arc::new(Activity { saw_traffic: AtomicBool::new(true), peer_closed: AtomicBool::new(false) });
    let on_write = activity.clone();
    let stream = InspectWriter::new(stream, move |_: &[u8]| on_write.saw_traffic.store(true, Relaxed));
    let on_read = activity.clone();
    let stream = InspectReader::new(stream, move |read: &[u8]| {
        let flag = if read.is_empty() { &on_read.peer_closed } else { &on_read.saw_traffic };
        flag.store(true, Relaxed);
    });
    let timed_out = async move {
        let current_limit = || if activity.peer_closed.load(Relaxed) { TICK } else { limit };
        let mut idle_for = Duration::ZERO;
        while idle_for < current_limit() {
            tokio::time::sleep(TICK).await;
            let saw_traffic = activity.saw_traffic.swap(false, Relaxed);
            idle_for = if saw_traffic { Duration::ZERO } else { idle_for + TICK };
        }
    };
    (stream, timed_out)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_may_be_silent_until_one_side_has_ended() {
        let (near, mut far) = tokio::io::duplex(1);
        let (mut near, timed_out) = watch(near, Duration::MAX);
        let mut timed_out = std::pin::pin!(timed_out);
        assert!(timeout(100 * TICK, &mut timed_out).await.is_err());
        far.shutdown().await.unwrap();
        near.read_to_end(&mut Vec::new()).await.unwrap();
        assert!(timeout(3 * TICK, timed_out).await.is_ok());
    }
}
