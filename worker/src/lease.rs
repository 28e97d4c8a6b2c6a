//! The worker's lease. Safety rests on epochs; the lease only tells when to suspend guests that
//! may be about to restart elsewhere.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

/// Whether the lease is held.
#[derive(Clone)]
pub struct Lease(watch::Sender<bool>);

impl Default for Lease {
    fn default() -> Self {
        Self(watch::Sender::new(true))
    }
}

impl Lease {
    pub fn set_held(&self, held: bool) {
        self.0.send_replace(held);
    }

    pub async fn until_held_is(&self, held: bool) {
        self.0.subscribe().wait_for(|current| *current == held).await.ok();
    }

    /// A timeout that counts neither time with guests suspended, nor time with this process frozen.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let expiry = async {
            for _ in 0..limit.as_secs() {
                self.until_held_is(true).await;
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            biased;
            value = work => Some(value),
            () = expiry => None,
        }
    }
}
