//! Bounds what deliveries take of this process, so that a slow receiver delays only its own events.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_types::id::WebhookId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::timeout;

const DATABASE_CONNECTIONS: usize = 2;
const REQUESTS_PER_WEBHOOK: usize = 16;
/// A delivery that gets no slot within this time is put off, as if it had failed.
const WAIT_LIMIT: Duration = Duration::from_secs(10);

pub struct WebhookSlots {
    database: Semaphore,
    by_webhook: Mutex<HashMap<WebhookId, Arc<Semaphore>>>,
}

impl WebhookSlots {
    pub fn new() -> Self {
        Self { database: Semaphore::new(DATABASE_CONNECTIONS), by_webhook: Mutex::default() }
    }

    pub async fn database(&self) -> Result<SemaphorePermit<'_>> {
        Ok(self.database.acquire().await?)
    }

    /// Returns `None` if the webhook's earlier requests are taking too long.
    pub async fn receiver(&self, webhook: &WebhookId) -> Option<OwnedSemaphorePermit> {
        let slots = {
            let mut by_webhook = self.by_webhook.lock().unwrap_or_else(PoisonError::into_inner);
            // Each permit and each waiter holds a reference.
            by_webhook.retain(|_, slots| Arc::strong_count(slots) > 1);
            by_webhook
                .entry(webhook.clone())
                .or_insert_with(|| Arc::new(Semaphore::new(REQUESTS_PER_WEBHOOK)))
                .clone()
        };
        timeout(WAIT_LIMIT, slots.acquire_owned()).await.ok()?.ok()
    }
}
