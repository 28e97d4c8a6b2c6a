//! Copying between two byte streams.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::{Duplex, PIECE_BYTES};

/// A side that takes no more may have said why, as a server does that refuses an upload. Its words
/// get this long to pass.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Copies both ways, until both have ended or one has failed.
pub async fn relay(one: &mut impl Duplex, other: &mut impl Duplex) -> io::Result<()> {
    let ((from_one, to_one), (from_other, to_other), broken) =
        (split(one), split(other), AtomicBool::new(false));
    tokio::try_join!(pump(from_one, to_other, &broken), pump(from_other, to_one, &broken)).map(drop)
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    broken: &AtomicBool,
) -> io::Result<()> {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    loop {
        piece.clear();
        let passed = match from.read_buf(&mut piece).await? {
            // A socket reports a reset once, and then looks as if it had ended.
            0 if broken.load(Ordering::Relaxed) => return Err(io::ErrorKind::ConnectionReset.into()),
            0 => to.shutdown().await,
            _ => {
                async {
                    to.write_all(&piece).await?;
                    to.flush().await
                }
                .await
            }
        };
        if passed.is_err() && !piece.is_empty() {
            broken.store(true, Ordering::Relaxed);
            tokio::time::sleep(LAST_WORDS).await;
        }
        if passed.is_err() || piece.is_empty() {
            return passed;
        }
    }
}
