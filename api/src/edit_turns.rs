//! Makes the partial edits of one file take turns. An agent sends several at once, and each must see the one before.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use berm_types::id::AccountId;
use tokio::sync::OwnedMutexGuard;

/// An account, the id of one of its Apps or Environments, and a path.
type File = (AccountId, String, String);

/// This covers one API process. Of two edits through different processes, one may be refused.
#[derive(Default)]
pub struct EditTurns(Mutex<HashMap<File, Weak<tokio::sync::Mutex<()>>>>);

impl EditTurns {
    /// The turn lasts until the result is dropped.
    pub async fn wait(&self, file: File) -> OwnedMutexGuard<()> {
        let queue = {
            let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            queues.retain(|_, queue| queue.strong_count() > 0);
            let queue = queues.get(&file).and_then(Weak::upgrade).unwrap_or_default();
            queues.insert(file, Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }
}
