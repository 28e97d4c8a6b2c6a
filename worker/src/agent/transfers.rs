//! The requests whose answer is a file: an archive, a patch, or a step towards a patch.

use std::fs::File;
use std::io::{Seek, Write};

use anyhow::{Result, bail, ensure};
use berm_protocol::agent::{AppDataStep, Comparison, Reply, Request};
use berm_protocol::files::Query;

use super::{Agent, SLOW_TIMEOUT, content_of, expect_done, protocol_error, receive_reply};

/// A new file, and the most that a guest may put in it.
pub struct Download {
    pub file: File,
    pub max_bytes: u64,
}

impl Agent {
    /// Returns a tar.zst of the files that the globs choose, and their number.
    pub async fn collect(
        &self,
        globs: Vec<String>,
        excluded: Vec<String>,
        target: Download,
    ) -> Result<(File, i32)> {
        let (archive, last) = self.download(Request::Collect { globs, excluded }, None, target).await?;
        let Reply::Count(files) = last else { return Err(protocol_error()) };
        Ok((archive, files.try_into().map_err(|_| protocol_error())?))
    }

    /// Returns a tar.zst of an absolute path.
    pub async fn export(&self, path: &str, target: Download) -> Result<File> {
        let (archive, last) =
            self.download(Request::Query(Query::Export { path: path.into() }), None, target).await?;
        expect_done(last).map(|()| archive)
    }

    /// `input` is the output of the step before.
    pub async fn compare(&self, step: Comparison, input: Option<File>, target: Download) -> Result<File> {
        match self.download(Request::Compare(step), input, target).await? {
            (_, Reply::NoPatch(cause)) => bail!("{cause:.1000}"),
            (output, last) => expect_done(last).map(|()| output),
        }
    }

    /// Returns the count that the step is answered by.
    pub async fn app_data(&self, step: AppDataStep) -> Result<u64> {
        self.count(Request::AppData(step), SLOW_TIMEOUT).await
    }

    /// Returns the file, rewound, and the reply that follows the output.
    async fn download(
        &self,
        request: Request,
        input: Option<File>,
        target: Download,
    ) -> Result<(File, Reply)> {
        let Download { mut file, max_bytes } = target;
        let mut channel = self.open(request).await?;
        if let Some(input) = input {
            if self.with_timeout(SLOW_TIMEOUT, receive_reply(&mut channel)).await? != Reply::Ready {
                return Err(protocol_error());
            }
            self.send_content(&mut channel, content_of(input)).await?;
        }
        let mut bytes = 0;
        loop {
            match self.with_timeout(SLOW_TIMEOUT, receive_reply(&mut channel)).await? {
                Reply::Output(piece) if piece.is_empty() => return Err(protocol_error()),
                Reply::Output(piece) => {
                    bytes += piece.len() as u64;
                    ensure!(bytes <= max_bytes, "the limit of {} MiB was reached", max_bytes >> 20);
                    file.write_all(&piece)?;
                }
                last => {
                    file.rewind()?;
                    return Ok((file, last));
                }
            }
        }
    }
}
