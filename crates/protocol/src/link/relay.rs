//! Copying between two byte streams.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::{Duplex, MAX_PAYLOAD_BYTES};

/// A peer that stops accepting data may have sent a reason, as a server does when it refuses an upload.
/// After a failed write, the other direction gets this long to deliver that reason.
const DRAIN_AFTER_FAILED_WRITE: Duration = Duration::from_secs(2);

/// Copies both ways, until both directions have ended or either has failed.
pub async fn relay(one: &mut impl Duplex, other: &mut impl Duplex) -> io::Result<()> {
    let (from_one, to_one) = split(one);
    let (from_other, to_other) = split(other);
    let write_failed = AtomicBool::new(false);
    tokio::try_join!(copy(from_one, to_other, &write_failed), copy(from_other, to_one, &write_failed))?;
    Ok(())
}

/// Copies one direction. Both directions share `write_failed`.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    write_failed: &AtomicBool,
) -> io::Result<()> {
    let mut piece = Vec::with_capacity(MAX_PAYLOAD_BYTES);
    loop {
        piece.clear();
        if from.read_buf(&mut piece).await? == 0 {
            // A socket reports a reset only once. If a write got that error, reads look like a clean end.
            if write_failed.load(Ordering::Relaxed) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            return to.shutdown().await;
        }
        if let Err(error) = write_and_flush(&mut to, &piece).await {
            write_failed.store(true, Ordering::Relaxed);
            tokio::time::sleep(DRAIN_AFTER_FAILED_WRITE).await;
            return Err(error);
        }
    }
}

async fn write_and_flush(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
