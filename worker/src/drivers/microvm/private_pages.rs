//! Reads a guest's RAM out of its VMM's process.
//!
//! A restored guest maps its RAM file privately, so the kernel copies each page when it is first written. The
//! process's page map tells those copies from the pages of the file, and only they need to be read.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};
use berm_storage::manifest::CHUNK_BYTES;
use rustix::fs::{FallocateFlags, fallocate, ioctl_ficlone};

use crate::sys::sparse;

const PAGE_BYTES: u64 = 4096;
/// The size of a page's entry in `/proc/PID/pagemap`, and the entry's flags.
const ENTRY_BYTES: usize = 8;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
/// The page map is read for this much RAM at a time.
const WINDOW_BYTES: u64 = 64 << 20;

/// Writes the RAM of the suspended guest in process `pid` to the empty file `target`. `base` is the file that the
/// guest has mapped, if any. Returns the ranges that may differ from `base`.
pub fn save(pid: u32, ram_bytes: u64, base: Option<&File>, target: &File) -> Result<Vec<Range<u64>>> {
    let address = find_ram(&fs::read_to_string(format!("/proc/{pid}/maps"))?, ram_bytes)?;
    let page_map = File::open(format!("/proc/{pid}/pagemap")).context("open the VMM's page map")?;
    let memory = File::open(format!("/proc/{pid}/mem")).context("open the VMM's memory")?;
    match base {
        // A boot snapshot is on another filesystem, and cannot be cloned.
        Some(base) if ioctl_ficlone(target, base).is_err() => sparse::copy(base, target)?,
        _ => target.set_len(ram_bytes)?,
    }

    static ZEROES: [u8; CHUNK_BYTES as usize] = [0; CHUNK_BYTES as usize];
    let mut chunk = vec![0; CHUNK_BYTES as usize];
    let mut changed = Vec::new();
    for offset in written_chunks(&page_map, address, ram_bytes)? {
        memory.read_exact_at(&mut chunk, address + offset).context("read the guest's RAM")?;
        if chunk != ZEROES {
            target.write_all_at(&chunk, offset)?;
        } else if base.is_some() {
            fallocate(target, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, CHUNK_BYTES)?;
        }
        changed.push(offset..offset + CHUNK_BYTES);
    }
    Ok(changed)
}

/// The address of the only private, writable mapping that has the size of the guest's RAM.
fn find_ram(maps: &str, ram_bytes: u64) -> Result<u64> {
    let address_if_ram = |line: &str| {
        let (start, rest) = line.split_once('-')?;
        let (end, rest) = rest.split_once(' ')?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let end = u64::from_str_radix(end, 16).ok()?;
        (rest.starts_with("rw-p") && end.checked_sub(start) == Some(ram_bytes)).then_some(start)
    };
    match maps.lines().filter_map(address_if_ram).collect::<Vec<_>>()[..] {
        [address] => Ok(address),
        ref found => bail!("{} of the VMM's mappings could be the guest's RAM", found.len()),
    }
}

/// The offset of each chunk that has a page of the process's own.
fn written_chunks(page_map: &File, address: u64, ram_bytes: u64) -> Result<Vec<u64>> {
    let is_private = |entry: &[u8; ENTRY_BYTES]| {
        let flags = u64::from_ne_bytes(*entry);
        flags & SWAPPED != 0 || flags & (PRESENT | FILE_BACKED) == PRESENT
    };
    let mut offsets = Vec::new();
    for window in (0..ram_bytes).step_by(WINDOW_BYTES as usize) {
        let pages = WINDOW_BYTES.min(ram_bytes - window) / PAGE_BYTES;
        let mut entries = vec![[0; ENTRY_BYTES]; pages as usize];
        let position = (address + window) / PAGE_BYTES * ENTRY_BYTES as u64;
        page_map.read_exact_at(entries.as_flattened_mut(), position).context("read the VMM's page map")?;
        let chunks = entries.chunks((CHUNK_BYTES / PAGE_BYTES) as usize);
        for (offset, entries) in (window..).step_by(CHUNK_BYTES as usize).zip(chunks) {
            if entries.iter().any(is_private) {
                offsets.push(offset);
            }
        }
    }
    Ok(offsets)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::ptr::null_mut;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// An odd size, so that no other mapping of the test's process has it.
    const RAM_BYTES: usize = 37 * CHUNK_BYTES as usize;

    fn writes() -> impl Strategy<Value = Vec<(usize, u8)>> {
        prop::collection::vec(((0..74usize).prop_map(|half| half * CHUNK_BYTES as usize / 2), 0..2u8), 0..30)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_saved_ram_is_whole_and_only_written_chunks_count_as_changed(before in writes(), after in writes()) {
            let base = tempfile::tempfile().unwrap();
            base.set_len(RAM_BYTES as u64).unwrap();
            for (offset, byte) in before {
                base.write_all_at(&[byte], offset as u64).unwrap();
            }
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the kernel picks a free address, and the slice is not used after the mapping has ended.
            let ram: &mut [u8] = unsafe {
                let address = libc::mmap(null_mut(), RAM_BYTES, access, libc::MAP_PRIVATE, base.as_raw_fd(), 0);
                assert_ne!(address, libc::MAP_FAILED);
                std::slice::from_raw_parts_mut(address.cast(), RAM_BYTES)
            };
            for (offset, byte) in &after {
                ram[*offset] = *byte;
            }
            // This also reads every page, which must not make any count as changed.
            let expected = ram.to_vec();

            let target = tempfile::tempfile().unwrap();
            let changed = save(std::process::id(), RAM_BYTES as u64, Some(&base), &target).unwrap();
            // SAFETY: as above.
            unsafe { libc::munmap(ram.as_mut_ptr().cast(), RAM_BYTES) };

            prop_assert!(fs::read(crate::sys::files::path_of(&target)).unwrap() == expected);
            let written: std::collections::BTreeSet<_> = after.iter().map(|(offset, _)| *offset as u64 / CHUNK_BYTES).collect();
            prop_assert!(changed.iter().map(|range| range.start / CHUNK_BYTES).eq(written));
        }
    }
}
