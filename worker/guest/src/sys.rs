//! The one raw system call that both sides need.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Calls `ioctl` and returns its non-negative result.
///
/// # Safety
/// `argument` must be what `request` expects: null, a small integer, or a pointer to a live
/// value of the request's type.
pub unsafe fn ioctl<T>(fd: impl AsFd, request: u32, argument: *mut T) -> io::Result<i32> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request as _, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}
