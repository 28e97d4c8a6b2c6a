//! Has the kernel deliver a guest's TCP connections to one socket, whatever their address and port.
//! A route makes every address local, for TCP alone, and a BPF program picks the socket.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::NAME_SERVER;

const INET: u8 = libc::AF_INET as u8;
const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();
const TABLE: u8 = 100;
/// From `linux/fib_rules.h`.
const FR_ACT_TO_TBL: u8 = 1;
const FRA_IP_PROTO: u16 = 22;

pub fn route_to_loopback() -> io::Result<()> {
    let mut netlink =
        File::from(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?);
    // ip link set lo up
    let up = libc::IFF_UP.to_ne_bytes();
    send_request(&mut netlink, libc::RTM_NEWLINK, &[[0; 4], LOOPBACK_INDEX, up, up].concat(), &[])?;
    // ip address add 127.0.0.53/32 dev lo. With only 127.0.0.1, glibc assumes that there is no IPv4.
    let address = [[INET, 32, 0, libc::RT_SCOPE_HOST], LOOPBACK_INDEX].concat();
    send_request(&mut netlink, libc::RTM_NEWADDR, &address, &[(libc::IFA_LOCAL, &NAME_SERVER.octets())])?;
    // ip route add local default dev lo src 127.0.0.1 table 100
    let route = [INET, 0, 0, 0, TABLE, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL, 0, 0, 0, 0];
    send_request(
        &mut netlink,
        libc::RTM_NEWROUTE,
        &route,
        &[(libc::RTA_OIF, &LOOPBACK_INDEX), (libc::RTA_PREFSRC, &Ipv4Addr::LOCALHOST.octets())],
    )?;
    // ip rule add ipproto tcp table 100
    let rule = [INET, 0, 0, 0, TABLE, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0];
    send_request(&mut netlink, libc::RTM_NEWRULE, &rule, &[(FRA_IP_PROTO, &[libc::IPPROTO_TCP as u8])])
}

/// Sends one request in the format of netlink(7), and reads its acknowledgement.
fn send_request(netlink: &mut File, kind: u16, head: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
    let mut body = head.to_vec();
    for (attribute_type, value) in attributes {
        // A `struct rtattr`, its value, and padding.
        body.extend((4 + value.len() as u16).to_ne_bytes());
        body.extend(attribute_type.to_ne_bytes());
        body.extend(*value);
        body.resize(body.len().next_multiple_of(4), 0);
    }
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;

    // A `struct nlmsghdr`, and the body.
    let mut message = Vec::new();
    message.extend((16 + body.len() as u32).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(flags.to_ne_bytes());
    message.extend([0u8; 8]); // The sequence number and port id.
    message.extend(body);
    netlink.write_all(&message)?;

    // A `struct nlmsghdr`, and then 0 or a negated errno.
    let mut acknowledgement = [0; 20];
    netlink.read_exact(&mut acknowledgement)?;
    let [.., a, b, c, d] = acknowledgement;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

/// From `linux/bpf.h`.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

/// An opcode, the source and target registers as two hex digits, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

/// The BPF program, which assigns each IPv4 connection outside 127.0.0.0/8 to the socket in `map`. Its
/// context is a `struct bpf_sk_lookup`.
fn program(map: i32) -> [Instruction; 22] {
    use Instruction as I;
    [
        I(0xbf, 0x16, 0, 0),    // r6 = context
        I(0x61, 0x62, 8, 0),    // r2 = context.family
        I(0x55, 0x02, 17, 2),   // if r2 != AF_INET goto end
        I(0x61, 0x62, 40, 0),   // r2 = context.local_ip4
        I(0x57, 0x02, 0, 0xff), // r2 = its first byte
        I(0x15, 0x02, 14, 127), // if r2 == 127 goto end
        I(0x62, 0x0a, -4, 0),   // key = 0, on the stack
        I(0xbf, 0xa2, 0, 0),    // r2 = the stack
        I(0x07, 0x02, 0, -4),   // r2 = &key
        I(0x18, 0x11, 0, map),  // r1 = map
        I(0x00, 0x00, 0, 0),    // (the rest of that constant)
        I(0x85, 0x00, 0, 1),    // r0 = bpf_map_lookup_elem(r1, r2)
        I(0x15, 0x00, 7, 0),    // if r0 == 0 goto end
        I(0xbf, 0x07, 0, 0),    // r7 = r0
        I(0xbf, 0x61, 0, 0),    // r1 = context
        I(0xbf, 0x72, 0, 0),    // r2 = r7
        I(0xb7, 0x03, 0, 0),    // r3 = 0
        I(0x85, 0x00, 0, 124),  // bpf_sk_assign(r1, r2, r3)
        I(0xbf, 0x71, 0, 0),    // r1 = r7
        I(0x85, 0x00, 0, 86),   // bpf_sk_release(r1)
        I(0xb7, 0x00, 0, 1),    // end: r0 = SK_PASS
        I(0x95, 0x00, 0, 0),    // return r0
    ]
}

/// Redirects the connections in this thread's network namespace to `listener`, for as long as the returned
/// BPF link stays open.
pub fn redirect_to(listener: &TcpListener) -> io::Result<OwnedFd> {
    set_transparent(listener)?;
    let key = 0u32;
    let socket = listener.as_raw_fd();
    let namespace = File::open("/proc/thread-self/ns/net")?;
    let raw_fd = |descriptor: &dyn AsRawFd| descriptor.as_raw_fd().cast_unsigned();
    // SAFETY: each list is the start of `union bpf_attr` for its command, and all that it points at
    // outlives the call. The commands that create something return a new descriptor.
    unsafe {
        // One entry, with a 4-byte key and a 4-byte value.
        let map = OwnedFd::from_raw_fd(bpf(MAP_CREATE, &[MAP_TYPE_SOCKMAP, 4, 4, 1])?);
        bpf(MAP_UPDATE_ELEM, &[[raw_fd(&map), 0], pointer(&key), pointer(&socket)].concat())?;

        let code = program(map.as_raw_fd());
        let mut load =
            [[PROG_TYPE_SK_LOOKUP, code.len() as u32], pointer(&code), pointer(b"Apache-2.0\0")].concat();
        // All further fields are zero, up to `expected_attach_type`.
        load.resize(17, 0);
        load.push(ATTACH_SK_LOOKUP);
        let loaded = OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?);

        Ok(OwnedFd::from_raw_fd(bpf(LINK_CREATE, &[raw_fd(&loaded), raw_fd(&namespace), ATTACH_SK_LOOKUP])?))
    }
}

/// Lets the listener's connections answer from addresses that no interface has.
fn set_transparent(listener: &TcpListener) -> io::Result<()> {
    let on = 1i32;
    // SAFETY: IP_TRANSPARENT takes an int.
    let result = unsafe {
        libc::setsockopt(listener.as_raw_fd(), libc::SOL_IP, libc::IP_TRANSPARENT, (&raw const on).cast(), 4)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The address of `value` as a 64-bit field of `union bpf_attr`, low half first.
fn pointer<T>(value: &T) -> [u32; 2] {
    let address = std::ptr::from_ref(value).expose_provenance();
    [address as u32, (address >> 32) as u32]
}

/// # Safety
/// `attributes` must be what `command` expects.
unsafe fn bpf(command: i32, attributes: &[u32]) -> io::Result<i32> {
    // SAFETY: the size is that of the list, and the caller guarantees the rest.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
