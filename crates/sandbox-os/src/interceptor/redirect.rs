//! A BPF program that delivers a guest's outbound TCP connections to one socket, whatever their address and
//! port. Connections to the guest's own addresses are left alone.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::netlink::AddressChange;

/// Connections to any further address of the guest count as outbound.
const OWN_ADDRESS_LIMIT: u32 = 1024;

/// From `linux/bpf.h`.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_HASH: u32 = 1;
const F_NO_PREALLOC: u32 = 1;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

/// An opcode, the source and target registers as two hex digits, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

/// The BPF program. It assigns an IPv4 connection to the socket in the map `sockets`, unless the connection's
/// address is in 127.0.0.0/8 or in the map `own`. Its context is a `struct bpf_sk_lookup`.
fn program(sockets: i32, own: i32) -> [Instruction; 29] {
    use Instruction as I;
    [
        I(0xbf, 0x16, 0, 0),       // r6 = context
        I(0x61, 0x62, 8, 0),       // r2 = context.family
        I(0x55, 0x02, 24, 2),      // if r2 != AF_INET goto end
        I(0x61, 0x62, 40, 0),      // r2 = context.local_ip4
        I(0x63, 0x2a, -4, 0),      // key = r2, on the stack
        I(0x57, 0x02, 0, 0xff),    // r2 = its first byte
        I(0x15, 0x02, 20, 127),    // if r2 == 127 goto end
        I(0xbf, 0xa2, 0, 0),       // r2 = the stack
        I(0x07, 0x02, 0, -4),      // r2 = &key
        I(0x18, 0x11, 0, own),     // r1 = own
        I(0x00, 0x00, 0, 0),       // (the rest of that constant)
        I(0x85, 0x00, 0, 1),       // r0 = bpf_map_lookup_elem(r1, r2)
        I(0x55, 0x00, 14, 0),      // if r0 != 0 goto end
        I(0x62, 0x0a, -4, 0),      // key = 0
        I(0xbf, 0xa2, 0, 0),       // r2 = the stack
        I(0x07, 0x02, 0, -4),      // r2 = &key
        I(0x18, 0x11, 0, sockets), // r1 = sockets
        I(0x00, 0x00, 0, 0),       // (the rest of that constant)
        I(0x85, 0x00, 0, 1),       // r0 = bpf_map_lookup_elem(r1, r2)
        I(0x15, 0x00, 7, 0),       // if r0 == 0 goto end
        I(0xbf, 0x07, 0, 0),       // r7 = r0
        I(0xbf, 0x61, 0, 0),       // r1 = context
        I(0xbf, 0x72, 0, 0),       // r2 = r7
        I(0xb7, 0x03, 0, 0),       // r3 = 0
        I(0x85, 0x00, 0, 124),     // bpf_sk_assign(r1, r2, r3)
        I(0xbf, 0x71, 0, 0),       // r1 = r7
        I(0x85, 0x00, 0, 86),      // bpf_sk_release(r1)
        I(0xb7, 0x00, 0, 1),       // end: r0 = SK_PASS
        I(0x95, 0x00, 0, 0),       // return r0
    ]
}

/// Connections are redirected for as long as this exists.
pub struct Redirect {
    own_addresses: OwnedFd,
    _link: OwnedFd,
}

impl Redirect {
    /// Redirects the connections in this thread's network namespace to `listener`.
    pub fn to(listener: &TcpListener) -> io::Result<Self> {
        set_transparent(listener)?;
        let key = 0u32;
        let socket = listener.as_raw_fd();
        let namespace = File::open("/proc/thread-self/ns/net")?;
        // SAFETY: each list is the start of `union bpf_attr` for its command, and all that it points at
        // outlives the call. The commands that create something return a new descriptor.
        unsafe {
            // Both maps have 4-byte keys and 4-byte values.
            let sockets = OwnedFd::from_raw_fd(bpf(MAP_CREATE, &[MAP_TYPE_SOCKMAP, 4, 4, 1])?);
            bpf(MAP_UPDATE_ELEM, &[[raw_fd(&sockets), 0], pointer(&key), pointer(&socket)].concat())?;
            let own_addresses = OwnedFd::from_raw_fd(bpf(
                MAP_CREATE,
                &[MAP_TYPE_HASH, 4, 4, OWN_ADDRESS_LIMIT, F_NO_PREALLOC],
            )?);

            let code = program(sockets.as_raw_fd(), own_addresses.as_raw_fd());
            let mut load =
                [[PROG_TYPE_SK_LOOKUP, code.len() as u32], pointer(&code), pointer(b"Apache-2.0\0")].concat();
            // All further fields are zero, up to `expected_attach_type`.
            load.resize(17, 0);
            load.push(ATTACH_SK_LOOKUP);
            let loaded = OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?);
            let link = bpf(LINK_CREATE, &[raw_fd(&loaded), raw_fd(&namespace), ATTACH_SK_LOOKUP])?;
            Ok(Self { own_addresses, _link: OwnedFd::from_raw_fd(link) })
        }
    }

    /// Keeps the list of the guest's own addresses up to date.
    pub fn note(&self, change: AddressChange) -> io::Result<()> {
        let map = [raw_fd(&self.own_addresses), 0];
        // SAFETY: each list is the start of `union bpf_attr` for its command. The key and the value have the
        // map's sizes, and outlive the call.
        unsafe {
            match change {
                AddressChange::Added(address) => {
                    bpf(MAP_UPDATE_ELEM, &[map, pointer(&address.octets()), pointer(&0u32)].concat())?
                }
                AddressChange::Removed(address) => {
                    bpf(MAP_DELETE_ELEM, &[map, pointer(&address.octets())].concat())?
                }
            };
        }
        Ok(())
    }
}

fn raw_fd(descriptor: &impl AsRawFd) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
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
