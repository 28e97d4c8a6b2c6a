//! What encryption adds to a measured time. A store cannot be run without encryption, so the cipher is timed
//! alone, on as many bytes. That is the most it can add, because berm runs it beside other work.

use berm_storage::StoreKey;

use crate::figures::{medians, milliseconds};

/// About the size of a compressed chunk.
const FRAME_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub enum Direction {
    Seal,
    Open,
}

pub fn print_share(direction: Direction, stored_bytes: u64, total_milliseconds: f64) {
    let key = StoreKey::new(&rand::random());
    let content = vec![1; FRAME_BYTES];
    let frame = key.seal(b"", &content).unwrap();
    let run_cipher = || {
        for _ in 0..stored_bytes.div_ceil(FRAME_BYTES as u64) {
            std::hint::black_box(match direction {
                Direction::Seal => key.seal(b"", &content).unwrap(),
                Direction::Open => key.open(b"", &frame).unwrap(),
            });
        }
    };
    let [time] = medians([&|| milliseconds(run_cipher)]);
    let percent = 100.0 * time / (total_milliseconds - time);
    println!(
        "  the cipher takes {time:.1} ms for those {} MiB, and so adds at most {percent:.1}%",
        stored_bytes >> 20
    );
}
