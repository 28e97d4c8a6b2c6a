//! TCP keepalives. They keep a load balancer or a firewall from dropping an idle connection, and end a
//! connection whose peer has vanished.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;

const PROBE_EVERY: Duration = Duration::from_secs(15);
const UNANSWERED_PROBES: u32 = 4;

pub fn keep_alive(socket: &impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_keepidle(socket, PROBE_EVERY)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_EVERY)?;
    sockopt::set_tcp_keepcnt(socket, UNANSWERED_PROBES)?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}
