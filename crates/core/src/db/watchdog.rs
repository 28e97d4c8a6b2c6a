//! Gives every wait for Postgres a deadline. After a failover, connections to the old server may go
//! silent with no reset. This module turns on TCP keepalives, and shuts down each connection that has
//! received nothing for too long. Its statement then fails with an I/O error, and the pool replaces it.
//!
//! sqlx has no such settings and hides its sockets, so they are found among this process's
//! descriptors: those connected to Postgres's port that have no keepalives yet. Sockets that berm
//! opens for a guest have keepalives from the start, and so are never mistaken for them.

use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;
use std::{fs, io};

use berm_net::keep_alive;
use rustix::net::sockopt;

const CHECK_EVERY: Duration = Duration::from_millis(500);

static WATCHDOG: Mutex<Watchdog> =
    Mutex::new(Watchdog { limit: Duration::from_secs(3600), suspensions: 0, sockets: Vec::new() });

struct Watchdog {
    limit: Duration,
    suspensions: usize,
    sockets: Vec<Socket>,
}

/// A socket that sqlx owns, and may close at any time.
struct Socket {
    descriptor: RawFd,
    /// The kernel's unique number for it, which tells it from a later socket with the same descriptor.
    cookie: u64,
}

/// The watchdog closes no connection while this guard exists.
pub struct Suspension(());

fn watchdog() -> MutexGuard<'static, Watchdog> {
    WATCHDOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the watchdog, if this is the first call.
pub fn set_limit(limit: Duration) {
    static START: Once = Once::new();
    watchdog().limit = limit;
    START.call_once(|| {
        std::thread::spawn(|| {
            loop {
                std::thread::sleep(CHECK_EVERY);
                watchdog().cut_silent_connections();
            }
        });
    });
}

/// How often a connection that is not in use must be pinged, so that it is not cut.
pub fn ping_interval() -> Duration {
    watchdog().limit / 3
}

pub fn suspend() -> Suspension {
    watchdog().suspensions += 1;
    Suspension(())
}

impl Drop for Suspension {
    fn drop(&mut self) {
        watchdog().suspensions -= 1;
    }
}

/// Starts watching any new sockets connected to `port`. Call after each new connection to Postgres.
pub fn adopt_connections_to(port: u16) -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")?.flatten() {
        let is_socket = fs::metadata(entry.path()).is_ok_and(|file| file.file_type().is_socket());
        let descriptor = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if is_socket
            && let Some(descriptor) = descriptor
            && let Some(stream) = duplicate(descriptor)
            && stream.peer_addr().is_ok_and(|peer| peer.port() == port)
            && sockopt::socket_keepalive(&stream) == Ok(false)
        {
            keep_alive(&stream)?;
            watchdog().sockets.push(Socket { descriptor, cookie: sockopt::socket_cookie(&stream)? });
        }
    }
    Ok(())
}

impl Watchdog {
    fn cut_silent_connections(&mut self) {
        if self.suspensions > 0 {
            return;
        }
        self.sockets.retain(|socket| {
            let Some(stream) = socket.if_still_open() else { return false };
            let is_silent = time_since_last_data(&stream) > self.limit;
            if is_silent {
                tracing::debug!("a connection to Postgres has gone silent, and is closed");
                stream.shutdown(Shutdown::Both).ok();
            }
            !is_silent
        });
    }
}

impl Socket {
    fn if_still_open(&self) -> Option<TcpStream> {
        duplicate(self.descriptor).filter(|stream| sockopt::socket_cookie(stream) == Ok(self.cookie))
    }
}

/// Duplicates the descriptor, whatever it refers to at this moment. Socket calls fail on anything but a
/// socket.
fn duplicate(descriptor: RawFd) -> Option<TcpStream> {
    // SAFETY: the call fails on a closed descriptor, and changes nothing about an open one.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: the copy is new, so nothing else owns it.
    (copy >= 0).then(|| unsafe { TcpStream::from_raw_fd(copy) })
}

fn time_since_last_data(stream: &TcpStream) -> Duration {
    // SAFETY: `tcp_info` holds only numbers, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: TCP_INFO writes at most `length` bytes. If it fails, `info` stays zero.
    unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut length,
        )
    };
    Duration::from_millis(info.tcpi_last_data_recv.into())
}
