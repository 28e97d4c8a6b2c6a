//! The requests for the steps of a build.

use anyhow::Result;
use berm_protocol::agent::{IMAGE_ENV_LIMIT, Reply, Request};
use berm_protocol::builds::{BuildRequest, Destination, ImageFacts};
use berm_storage::Writer;
use berm_types::environments::Variables;
use berm_types::failure::{Code, Failure};

use super::{Agent, Content, SLOW_TIMEOUT, expect_done, protocol_error, receive_reply};

impl Agent {
    pub async fn make_folder(&self, path: String, owner: String) -> Result<()> {
        expect_done(self.call(Request::Build(BuildRequest::MakeFolder { path, owner }), SLOW_TIMEOUT).await?)
    }

    pub async fn unpack(&self, destination: Destination, archive: Content) -> Result<()> {
        self.call_with_content(Request::Build(BuildRequest::Unpack(destination)), Some(archive))
            .await
            .map(drop)
    }

    /// Writes an archive of the sources, whose files may take up to `max_bytes`.
    pub async fn pack(&self, sources: Vec<String>, max_bytes: u64, archive: &mut Writer) -> Result<()> {
        // An archive's headers and padding can take more than the files.
        let mut bytes_left = max_bytes.saturating_mul(4);
        let mut channel = self.open(Request::Build(BuildRequest::Pack { sources, max_bytes })).await?;
        loop {
            match self.with_timeout(SLOW_TIMEOUT, receive_reply(&mut channel)).await? {
                Reply::Output(piece) if !piece.is_empty() => {
                    bytes_left = bytes_left.checked_sub(piece.len() as u64).ok_or_else(protocol_error)?;
                    archive.write(piece).await.map_err(|error| {
                        Failure::new(Code::StoreUnavailable, format!("could not {error}"))
                    })?;
                }
                last => return expect_done(last),
            }
        }
    }

    /// Stores `variables` as the image's, if any are given.
    pub async fn finish_step(&self, variables: Option<Variables>) -> Result<ImageFacts> {
        let reply = self.call(Request::Build(BuildRequest::FinishStep { variables }), SLOW_TIMEOUT).await?;
        let Reply::ImageFacts(facts) = reply else { return Err(protocol_error()) };
        let texts = || facts.variables.iter().flat_map(|(name, value)| [name, value]);
        let is_valid = texts().map(String::len).sum::<usize>() <= IMAGE_ENV_LIMIT
            && texts().all(|text| !text.contains('\0'));
        if is_valid { Ok(facts) } else { Err(protocol_error()) }
    }
}
