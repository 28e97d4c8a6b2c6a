//! Tells a Run's standard output from its standard error.
//!
//! Both streams are recorded as one output, in the order in which they arrived. Beside that is a list of
//! *switches*: the offsets at which the output changes from one stream to the other. The output begins with
//! standard output.

use berm_types::processes::OutputStream;

/// The most switches of one Run. Later output is dropped, as it is past the size limit.
pub const SWITCH_LIMIT: usize = 1_000_000;

/// The stream that follows this many switches.
pub fn stream_after(switches: usize) -> OutputStream {
    if switches.is_multiple_of(2) { OutputStream::Stdout } else { OutputStream::Stderr }
}

/// Picks one stream out of the combined output, which it must be given from the start.
pub struct StreamFilter {
    wanted: OutputStream,
    /// How many bytes of the wanted stream are still to be left out.
    to_skip: u64,
    /// The offset in the combined output at which the next piece begins.
    position: usize,
}

impl StreamFilter {
    /// `offset` counts the bytes of the wanted stream.
    pub fn new(wanted: OutputStream, offset: u64) -> Self {
        Self { wanted, to_skip: offset, position: 0 }
    }

    /// Returns the wanted bytes of the next piece. `switches` must cover the whole piece.
    pub fn apply(&mut self, mut piece: &[u8], switches: &[i32]) -> Vec<u8> {
        let mut kept = Vec::new();
        while !piece.is_empty() {
            let passed = switches.partition_point(|switch| *switch as usize <= self.position);
            let until_switch = switches.get(passed).map_or(usize::MAX, |next| *next as usize - self.position);
            let (of_one_stream, rest) = piece.split_at(until_switch.min(piece.len()));
            if stream_after(passed) == self.wanted {
                let skipped = self.to_skip.min(of_one_stream.len() as u64);
                kept.extend(&of_one_stream[skipped as usize..]);
                self.to_skip -= skipped;
            }
            self.position += of_one_stream.len();
            piece = rest;
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_stream_comes_back_from_any_offset_however_the_output_is_cut(
            bytes in prop::collection::vec(any::<(bool, u8)>(), 0..60),
            wants_errors: bool,
            offset in 0..40usize,
            piece_length in 1..20usize,
        ) {
            let stream_of = |is_error| if is_error { OutputStream::Stderr } else { OutputStream::Stdout };
            let mut switches = Vec::new();
            for (position, (is_error, _)) in (0..).zip(&bytes) {
                if stream_after(switches.len()) != stream_of(*is_error) {
                    switches.push(position);
                }
            }
            let combined: Vec<u8> = bytes.iter().map(|(_, byte)| *byte).collect();

            let mut filter = StreamFilter::new(stream_of(wants_errors), offset as u64);
            let found: Vec<u8> = combined.chunks(piece_length).flat_map(|piece| filter.apply(piece, &switches)).collect();
            let wanted = bytes.iter().filter(|(is_error, _)| *is_error == wants_errors).map(|(_, byte)| *byte);
            prop_assert_eq!(found, wanted.skip(offset).collect::<Vec<_>>());
        }
    }
}
