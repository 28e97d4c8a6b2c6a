//! The requests that change any path of an Environment.

use anyhow::Result;
use berm_protocol::agent::{Reply, Request};
use berm_protocol::filesystem::{Entry, PathChange};

use super::{Agent, Content, SLOW_TIMEOUT, protocol_error, receive_reply};

/// The most memory that the entries of one change may take. The largest upload stays below this.
const ENTRIES_BYTES_LIMIT: usize = 32 << 20;

impl Agent {
    /// Returns the files and folders that the change has made. `content` is for a write.
    pub async fn change_paths(
        &self,
        user: String,
        change: PathChange,
        is_retry: bool,
        mut content: Option<Content>,
    ) -> Result<Vec<Entry>> {
        let most_entries = match &change {
            PathChange::Write { files, .. } => files.len(),
            _ => 1,
        };
        let request = Request::ChangePaths { user, change, is_retry };
        let mut channel = self.open(request).await?;
        let mut entries = Vec::new();
        let mut bytes = 0;
        loop {
            match self.with_timeout(SLOW_TIMEOUT, receive_reply(&mut channel)).await? {
                Reply::Ready if let Some(content) = content.take() => {
                    self.send_content(&mut channel, content).await?
                }
                Reply::Entries(batch) if !batch.is_empty() => {
                    bytes += batch.iter().map(Entry::size_in_memory).sum::<usize>();
                    if bytes > ENTRIES_BYTES_LIMIT || entries.len() + batch.len() > most_entries {
                        return Err(protocol_error());
                    }
                    entries.extend(batch);
                }
                Reply::Done => return Ok(entries),
                _ => return Err(protocol_error()),
            }
        }
    }
}
