//! The raw system calls that both the agent and the worker need.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// Calls `ioctl` and returns its non-negative result.
///
/// # Safety
/// `argument` must be what `request` expects: null, a small integer, or a pointer to a live
/// value of the request's type.
pub unsafe fn ioctl<T>(fd: impl AsFd, request: u32, argument: *mut T) -> io::Result<i32> {
    // SAFETY: the descriptor is open, and the caller guarantees that the argument is valid.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request as _, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// Puts this thread under a Landlock ruleset. Allocates nothing, so it is safe to call after a fork.
pub fn restrict_self(ruleset: &OwnedFd) -> io::Result<()> {
    // SAFETY: landlock_restrict_self(2) takes a ruleset's descriptor and flags.
    match unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
