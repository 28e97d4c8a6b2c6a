//! Tracks which paths were written on a volume, with fanotify on the filesystem under the overlay.
//!
//! Events stay in the kernel's queue until [`WriteTracker::take`] reads them. The queue holds 16,384, and
//! then overflows. An overflow, like any other doubt, is reported as a write to [`EVERYTHING`].

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use libc::c_int;

/// A list of written paths with only the root in it: any file may have changed.
pub const EVERYTHING: &[u8] = b"/\0";
/// Earlier kernels do not report writes that come through an overlay.
const MIN_KERNEL: [u32; 2] = [6, 8];
const EVENTS: u64 = libc::FAN_MODIFY
    | libc::FAN_CLOSE_WRITE
    | libc::FAN_ATTRIB
    | libc::FAN_CREATE
    | libc::FAN_DELETE
    | libc::FAN_MOVE
    | libc::FAN_ONDIR;
/// The most bytes of events that one call reads, and the most bytes of paths that it returns.
const BYTES_LIMIT: usize = 4 << 20;

pub struct WriteTracker {
    events: File,
    volume: File,
}

impl WriteTracker {
    /// Fails on an old kernel, and past `fs.fanotify.max_user_groups`.
    pub fn watch(volume: &File) -> io::Result<Self> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let version = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
        if version.lt(MIN_KERNEL) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let flags =
            libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_DFID_NAME | libc::FAN_REPORT_FID;
        // SAFETY: the call takes only flags, and returns a new descriptor.
        let events = unsafe { file_from_result(libc::fanotify_init(flags, 0)) }?;
        let mark = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
        // SAFETY: both descriptors are open. Without a path, the second descriptor names what is marked.
        match unsafe { libc::fanotify_mark(events.as_raw_fd(), mark, EVENTS, volume.as_raw_fd(), null()) } {
            0 => Ok(Self { events, volume: volume.try_clone()? }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The sandbox's paths at or below which something was written since the last call, each ended
    /// by NUL. A write through a memory mapping counts once the mapping is closed.
    pub fn take(&self) -> Vec<u8> {
        let mut events = Vec::new();
        let mut batch = vec![0; 64 << 10];
        while events.len() < BYTES_LIMIT {
            match (&self.events).read(&mut batch) {
                Ok(length @ 1..) => events.extend(&batch[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return self.written_paths(&events).unwrap_or(EVERYTHING.into());
                }
                _ => break,
            }
        }
        EVERYTHING.into()
    }

    /// Parses events in the format of fanotify(7). Returns `None` if the list could be incomplete.
    fn written_paths(&self, mut events: &[u8]) -> Option<Vec<u8>> {
        let upper = path_of(&self.volume)?.join("upper");
        let mut paths = Vec::new();
        while !events.is_empty() {
            // Each event begins with a `struct fanotify_event_metadata`.
            let event_length = read_le::<4>(events, 0)?;
            let metadata_length = read_le::<2>(events, 6)?;
            let event = events.split_off(..event_length)?;
            let mask = read_le::<8>(event, 8)? as u64;
            if mask & libc::FAN_Q_OVERFLOW != 0 {
                return None;
            }
            self.add_paths(event.get(metadata_length..)?, &upper, &mut paths)?;
            if paths.len() > BYTES_LIMIT {
                return None;
            }
        }
        Some(paths)
    }

    /// Appends the paths in one event's records to `paths`. Returns `None` if the event may have changed
    /// other paths too.
    fn add_paths(&self, mut records: &[u8], upper: &Path, paths: &mut Vec<u8>) -> Option<()> {
        let mut event_has_name = false;
        while !records.is_empty() {
            // Each record is a `struct fanotify_event_info_fid`: 12 bytes, a `struct file_handle`, and
            // then a name if the handle is a folder's.
            let record_length = read_le::<2>(records, 2)?;
            let record = records.split_off(..record_length)?;
            let handle_length = 8 + read_le::<4>(record, 12)?;
            let (handle, padded_name) = record.get(12..)?.split_at_checked(handle_length)?;
            let opened = self.open_handle(handle).ok()?;
            let name = padded_name.split(|byte| *byte == 0).next()?;

            if record[0] == libc::FAN_EVENT_INFO_TYPE_FID {
                // A file with hard links has also changed under names that the event does not give. Only
                // creating or removing a hard link makes an event without any name.
                if let Some(file) = opened {
                    let metadata = file.metadata().ok()?;
                    let has_other_names = metadata.nlink() > u64::from(event_has_name);
                    if (metadata.is_file() || metadata.is_symlink()) && has_other_names {
                        return None;
                    }
                }
                continue;
            }
            event_has_name = true;
            // A deleted folder can be skipped, because its deletion was an event in its parent.
            if let Some(folder) = opened
                && name != b"."
                && let Ok(folder) = path_of(&folder)?.strip_prefix(upper)
            {
                let path = Path::new("/").join(folder).join(OsStr::from_bytes(name));
                paths.extend(path.as_os_str().as_bytes());
                paths.push(0);
            }
        }
        Some(())
    }

    /// Returns `None` if the file or folder was deleted.
    fn open_handle(&self, handle: &[u8]) -> io::Result<Option<File>> {
        let volume = self.volume.as_raw_fd();
        let flags = libc::O_PATH | libc::O_CLOEXEC;
        // SAFETY: `handle` is a whole `struct file_handle`, and the call returns a new descriptor.
        match unsafe {
            file_from_result(
                libc::syscall(libc::SYS_open_by_handle_at, volume, handle.as_ptr(), flags) as c_int
            )
        } {
            Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => Ok(None),
            other => other.map(Some),
        }
    }
}

/// # Safety
/// `result` must be -1, or a descriptor that nothing else owns.
unsafe fn file_from_result(result: c_int) -> io::Result<File> {
    // SAFETY: the caller guarantees that nothing else owns the descriptor.
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { File::from_raw_fd(result) }) }
}

fn path_of(file: &File) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

/// Reads a little-endian integer of `BYTES` bytes at `offset`.
fn read_le<const BYTES: usize>(bytes: &[u8], offset: usize) -> Option<usize> {
    let field = bytes.get(offset..offset + BYTES)?;
    Some(field.iter().rfold(0, |number, byte| number << 8 | usize::from(*byte)))
}
