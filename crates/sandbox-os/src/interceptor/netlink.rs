//! The guest's routes and addresses, through the messages of rtnetlink(7).

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::NAME_SERVER;

const INET: u8 = libc::AF_INET as u8;
const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();
const TABLE: u8 = 100;
/// After the rule for the main table, so that routes which the guest adds, as Docker does, come first.
const RULE_PRIORITY: u32 = 40_000;
/// From `linux/fib_rules.h`.
const FR_ACT_TO_TBL: u8 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_IP_PROTO: u16 = 22;
/// The sizes of a `struct nlmsghdr`, a `struct ifaddrmsg` and a `struct rtattr`.
const HEADER_BYTES: usize = 16;
const ADDRESS_HEAD_BYTES: usize = 8;
const ATTRIBUTE_HEAD_BYTES: usize = 4;

fn open(flags: SocketFlags) -> io::Result<File> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC | flags, None)?.into())
}

/// Makes every address that has no other route local, for TCP alone.
pub fn route_to_loopback() -> io::Result<()> {
    let mut netlink = open(SocketFlags::empty())?;
    // ip link set lo up
    let up = libc::IFF_UP.to_ne_bytes();
    send_request(&mut netlink, libc::RTM_NEWLINK, &[[0; 4], LOOPBACK_INDEX, up, up].concat(), &[])?;
    // ip address add NAME_SERVER/32 dev lo scope host. With only 127.0.0.1, glibc also assumes that there is no IPv4.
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
    // ip rule add ipproto tcp table 100 priority 40000
    let rule = [INET, 0, 0, 0, TABLE, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0];
    send_request(
        &mut netlink,
        libc::RTM_NEWRULE,
        &rule,
        &[(FRA_IP_PROTO, &[libc::IPPROTO_TCP as u8]), (FRA_PRIORITY, &RULE_PRIORITY.to_ne_bytes())],
    )
}

/// Sends one request, and reads its acknowledgement.
fn send_request(netlink: &mut File, kind: u16, head: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
    let mut body = head.to_vec();
    for (attribute_type, value) in attributes {
        // A `struct rtattr`, its value, and padding.
        body.extend(((ATTRIBUTE_HEAD_BYTES + value.len()) as u16).to_ne_bytes());
        body.extend(attribute_type.to_ne_bytes());
        body.extend(*value);
        body.resize(body.len().next_multiple_of(4), 0);
    }
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    // A `struct nlmsghdr`, and the body.
    let mut message = Vec::new();
    message.extend(((HEADER_BYTES + body.len()) as u32).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(flags.to_ne_bytes());
    message.extend([0u8; 8]); // The sequence number and port id.
    message.extend(body);
    netlink.write_all(&message)?;

    // A `struct nlmsghdr`, and then 0 or a negated errno.
    let mut acknowledgement = [0; HEADER_BYTES + 4];
    netlink.read_exact(&mut acknowledgement)?;
    let [.., a, b, c, d] = acknowledgement;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

/// A non-blocking socket that gets one message for each IPv4 address that is added or removed.
pub fn watch_addresses() -> io::Result<File> {
    let socket = open(SocketFlags::NONBLOCK)?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_IPV4_IFADDR as u32))?;
    Ok(socket)
}

pub enum AddressChange {
    Added(Ipv4Addr),
    Removed(Ipv4Addr),
}

impl AddressChange {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut attributes = message.get(HEADER_BYTES + ADDRESS_HEAD_BYTES..)?;
        while u16_at(attributes, 2)? != libc::IFA_LOCAL {
            let length = usize::from(u16_at(attributes, 0)?).max(ATTRIBUTE_HEAD_BYTES);
            attributes = attributes.get(length.next_multiple_of(4)..)?;
        }
        let address = Ipv4Addr::from(*attributes.get(ATTRIBUTE_HEAD_BYTES..)?.first_chunk::<4>()?);
        match u16_at(message, 4)? {
            libc::RTM_NEWADDR => Some(Self::Added(address)),
            libc::RTM_DELADDR => Some(Self::Removed(address)),
            _ => None,
        }
    }
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
