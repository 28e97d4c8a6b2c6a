//! Reads a `multipart/form-data` body with bounded memory.
//!
//! The parser buffers all input that is ready, and any amount of input while it looks for a boundary or for the
//! end of a part's headers. So it gets a chunk only when it cannot go on without one, and only up to a limit.

use std::convert::Infallible;
use std::pin::pin;

use axum::body::Bytes;
use berm_types::failure::Failure;
use futures::FutureExt;
use futures::channel::mpsc::{self, UnboundedSender};
use multer::{Field, Multipart};

use crate::http::body::BodyReader;

/// How much input the parser may take without returning a part or a piece of one.
const LOOKAHEAD_LIMIT: usize = 1 << 20;

pub struct Parts {
    parser: Multipart<'static>,
    feeder: Feeder,
}

struct Feeder {
    body: BodyReader,
    to_parser: UnboundedSender<Result<Bytes, Infallible>>,
}

impl Parts {
    pub fn new(content_type: &str, body: BodyReader) -> Result<Self, Failure> {
        let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
        let (to_parser, input) = mpsc::unbounded();
        Ok(Self { parser: Multipart::new(input, boundary), feeder: Feeder { body, to_parser } })
    }

    /// The previous part must have been read to its end, and dropped.
    pub async fn next_part(&mut self) -> Result<Option<Field<'static>>, Failure> {
        self.feeder.feed_until_done(self.parser.next_field()).await
    }

    pub async fn next_piece(&mut self, part: &mut Field<'static>) -> Result<Option<Bytes>, Failure> {
        self.feeder.feed_until_done(part.chunk()).await
    }
}

impl Feeder {
    async fn feed_until_done<T>(
        &mut self,
        parsing: impl Future<Output = multer::Result<T>>,
    ) -> Result<T, Failure> {
        let mut parsing = pin!(parsing);
        let mut fed_bytes = 0;
        loop {
            if let Some(parsed) = parsing.as_mut().now_or_never() {
                return parsed.map_err(malformed);
            } else if fed_bytes > LOOKAHEAD_LIMIT {
                return Err(malformed("it has over 1 MiB outside the parts' contents"));
            } else if self.to_parser.is_closed() {
                return Err(malformed("it ends early"));
            }
            match self.body.next().await? {
                Some(chunk) => {
                    fed_bytes += chunk.len();
                    self.to_parser.unbounded_send(Ok(chunk)).ok();
                }
                None => self.to_parser.close_channel(),
            }
        }
    }
}

fn malformed(cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("The body is not valid `multipart/form-data`: {cause}."))
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use berm_types::failure::Code;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Sends `bytes` in chunks, and returns the content of each part.
    fn read_all(bytes: &[u8], chunk_length: usize) -> Result<Vec<Vec<u8>>, Failure> {
        let chunks: Vec<_> =
            bytes.chunks(chunk_length).map(|chunk| Ok::<_, Infallible>(chunk.to_vec())).collect();
        let body = Body::from_stream(futures::stream::iter(chunks));
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let reader = BodyReader::new(&Default::default(), body, u64::MAX, Code::FileLimit)?;
            let mut parts = Parts::new("multipart/form-data; boundary=edge", reader)?;
            let mut contents = Vec::new();
            while let Some(mut part) = parts.next_part().await? {
                let mut content = Vec::new();
                while let Some(piece) = parts.next_piece(&mut part).await? {
                    content.extend(piece);
                }
                contents.push(content);
            }
            Ok(contents)
        })
    }

    fn form(contents: &[Vec<u8>]) -> Vec<u8> {
        let head = b"--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n";
        let parts = contents.iter().flat_map(|content| [&head[..], content, b"\r\n"].concat());
        parts.chain(*b"--edge--").collect()
    }

    fn contents() -> impl Strategy<Value = Vec<Vec<u8>>> {
        prop::collection::vec("(\r\n|\r|-|--edg|x|\0){0,9}".prop_map(String::into_bytes), 1..4)
    }

    #[test]
    fn a_body_without_a_boundary_is_not_buffered_to_its_end() {
        let failure = read_all(&vec![b'x'; 4 * LOOKAHEAD_LIMIT], 256 << 10).unwrap_err();
        assert!(failure.message.contains("over 1 MiB"), "{failure}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn parts_come_through_however_the_body_is_cut(contents in contents(), chunk_length in 1..200usize) {
            prop_assert_eq!(read_all(&form(&contents), chunk_length), Ok(contents));
        }

        #[test]
        fn a_body_that_ends_early_is_refused(contents in contents(), end: Index, chunk_length in 1..200usize) {
            let bytes = form(&contents);
            let failure = read_all(&bytes[..end.index(bytes.len())], chunk_length).unwrap_err();
            prop_assert_eq!(failure.code, Code::InvalidRequest);
        }

        #[test]
        fn a_damaged_body_is_read_or_refused_as_invalid(contents in contents(), at: Index, byte: u8) {
            let mut bytes = form(&contents);
            *at.get_mut(&mut bytes) = byte;
            prop_assert!(read_all(&bytes, 16).err().is_none_or(|failure| failure.code == Code::InvalidRequest));
        }
    }
}
