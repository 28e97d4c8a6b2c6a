//! Which paths were written on a volume, as fanotify tells of the filesystem under the overlay.
//!
//! Nobody reads the events until they are asked for. The kernel keeps 16,384, and then says that it
//! has dropped some. That, and any other doubt, is reported as a touch of [`EVERYTHING`].

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use libc::c_int;

pub const EVERYTHING: &[u8] = b"/\0";
/// Earlier kernels keep quiet about writes that come through an overlay.
const FIRST_KERNEL: [u32; 2] = [6, 8];
const EVENTS: u64 = libc::FAN_MODIFY
    | libc::FAN_CLOSE_WRITE
    | libc::FAN_ATTRIB
    | libc::FAN_CREATE
    | libc::FAN_DELETE
    | libc::FAN_MOVE
    | libc::FAN_ONDIR;
/// Of the events that are read at one time, and of the paths made of them.
const BYTES_LIMIT: usize = 4 << 20;

pub struct WriteTracker {
    events: File,
    volume: File,
}

impl WriteTracker {
    /// Fails on an old kernel, and past `fs.fanotify.max_user_groups`.
    pub fn watch(volume: &File) -> io::Result<Self> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        if release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).lt(FIRST_KERNEL) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let flags =
            libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_DFID_NAME | libc::FAN_REPORT_FID;
        // SAFETY: the call takes only flags, and returns a new descriptor.
        let events = unsafe { adopt(libc::fanotify_init(flags, 0)) }?;
        let mark = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
        // SAFETY: both descriptors are open. Without a path, the second names what is marked.
        match unsafe { libc::fanotify_mark(events.as_raw_fd(), mark, EVENTS, volume.as_raw_fd(), null()) } {
            0 => Ok(Self { events, volume: volume.try_clone()? }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The sandbox's paths at or below which something was written since the last call, each ended
    /// by NUL. A write through a mapping counts once that is closed.
    pub fn take(&self) -> Vec<u8> {
        let (mut events, mut batch) = (Vec::new(), vec![0; 64 << 10]);
        while events.len() < BYTES_LIMIT {
            match (&self.events).read(&mut batch) {
                Ok(length @ 1..) => events.extend(&batch[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return self.paths(&events).unwrap_or(EVERYTHING.into());
                }
                _ => break,
            }
        }
        EVERYTHING.into()
    }

    /// The layouts are those of fanotify(7).
    fn paths(&self, mut events: &[u8]) -> Option<Vec<u8>> {
        let (upper, mut paths) = (path_of(&self.volume)?.join("upper"), Vec::new());
        while !events.is_empty() {
            let (length, header) = (number::<4>(events, 0)?, number::<2>(events, 6)?);
            let event = events.split_off(..length).filter(|_| length > 0)?;
            if number::<8>(event, 8)? as u64 & libc::FAN_Q_OVERFLOW != 0 {
                return None;
            }
            let (mut records, mut has_name) = (event.get(header..)?, false);
            while !records.is_empty() {
                let record = records.split_off(..number::<2>(records, 2)?)?;
                let (handle, name) = record.get(12..)?.split_at_checked(8 + number::<4>(record, 12)?)?;
                let (found, name) = (self.open(handle).ok()?, name.split(|byte| *byte == 0).next()?);
                if record[0] == libc::FAN_EVENT_INFO_TYPE_FID {
                    // A file may have changed under its other names too. Only the making or removing
                    // of such a name is an event that has none.
                    if let Some(file) = found.map(|file| file.metadata()).transpose().ok()?
                        && (file.is_file() || file.is_symlink())
                        && file.nlink() > u64::from(has_name)
                    {
                        return None;
                    }
                    continue;
                }
                has_name = true;
                // A folder that is gone was itself a touch of its parent.
                if let Some(folder) = found.filter(|_| name != b".")
                    && let Ok(folder) = path_of(&folder)?.strip_prefix(&upper)
                {
                    let path = Path::new("/").join(folder).join(OsStr::from_bytes(name));
                    paths.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
                }
            }
            if paths.len() > BYTES_LIMIT {
                return None;
            }
        }
        Some(paths)
    }

    /// Returns `None` for what was deleted.
    fn open(&self, handle: &[u8]) -> io::Result<Option<File>> {
        let (volume, flags) = (self.volume.as_raw_fd(), libc::O_PATH | libc::O_CLOEXEC);
        // SAFETY: `handle` is a whole `struct file_handle`, and the call returns a new descriptor.
        match unsafe {
            adopt(libc::syscall(libc::SYS_open_by_handle_at, volume, handle.as_ptr(), flags) as c_int)
        } {
            Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => Ok(None),
            other => other.map(Some),
        }
    }
}

/// # Safety
/// `result` must be -1, or a descriptor that nothing else owns.
unsafe fn adopt(result: c_int) -> io::Result<File> {
    // SAFETY: the caller vouches for it.
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { File::from_raw_fd(result) }) }
}

fn path_of(file: &File) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

/// One of `BYTES` bytes, little-endian.
fn number<const BYTES: usize>(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(bytes.get(offset..offset + BYTES)?.iter().rfold(0, |number, byte| number << 8 | usize::from(*byte)))
}
