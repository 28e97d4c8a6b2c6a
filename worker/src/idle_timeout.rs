//! Tells when a relayed connection has carried nothing for too long.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use berm_protocol::link::Duplex;
use tokio_util::io::{InspectReader, InspectWriter};

/// Once one side has ended, this is the limit. Such a peer has mostly gone altogether.
const TICK: Duration = Duration::from_secs(30);

/// The second result resolves after a silence of `limit`, or up to [`TICK`] more.
pub fn watch(stream: impl Duplex, limit: Duration) -> (impl Duplex, impl Future<Output = ()>) {
    let flags = Arc::new([AtomicBool::new(true), AtomicBool::new(false)]);
    let (reading, writing) = (flags.clone(), flags.clone());
    let stream = InspectWriter::new(stream, move |_: &[u8]| writing[0].store(true, Relaxed));
    let stream = InspectReader::new(stream, move |read: &[u8]| {
        reading[usize::from(read.is_empty())].store(true, Relaxed)
    });
    let silence = async move {
        let ([heard, ended], mut silent) = (&*flags, Duration::ZERO);
        while silent < if ended.load(Relaxed) { TICK } else { limit } {
            tokio::time::sleep(TICK).await;
            silent = if heard.swap(false, Relaxed) { Duration::ZERO } else { silent + TICK };
        }
    };
    (stream, silence)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_may_be_silent_until_one_side_has_ended() {
        let (near, mut far) = tokio::io::duplex(1);
        let (mut near, silence) = watch(near, Duration::MAX);
        let mut silence = std::pin::pin!(silence);
        assert!(timeout(100 * TICK, &mut silence).await.is_err());
        far.shutdown().await.unwrap();
        near.read_to_end(&mut Vec::new()).await.unwrap();
        assert!(timeout(3 * TICK, silence).await.is_ok());
    }
}
