//! Proxies one TCP connection of a guest. Its bytes pass unchanged, except for HTTPS to a host that has
//! credentials, and plain HTTP that must be checked or sent to a proxy.

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berm_core::environments::network_rules::Rules;
use berm_net::address_guard::Route;
use berm_protocol::link::{Duplex, relay};
use berm_types::events::Reason;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::rustls::server::Acceptor;

use super::upstream::dial;
use super::{Egress, Refused, Target, http, valid_domain};
use crate::idle_timeout;

const HTTP_PORT: u16 = 80;
const HELLO_LIMIT: usize = 64 << 10;

/// What a client's first bytes show.
#[derive(Debug, PartialEq)]
enum Sniffed {
    NotTls,
    /// The bytes look like TLS, but are not a readable ClientHello.
    Malformed,
    ClientHello {
        name: Option<String>,
        may_be_http: bool,
    },
}

/// Runs until the connection ends, or the rules stop allowing its host or addresses.
pub async fn proxy(egress: &Arc<Egress>, target: &Target, guest: Box<dyn Duplex>) -> Result<()> {
    let (guest, timed_out) = idle_timeout::watch(guest, Duration::MAX);
    tokio::select! {
        biased;
        () = egress.until_rules(|rules| !rules.allow(&target.host)) => bail!(Refused(Reason::Policy)),
        forwarded = route_and_forward(egress, target, guest) => forwarded,
        () = timed_out => Ok(()),
    }
}

async fn route_and_forward(
    egress: &Arc<Egress>,
    target: &Target,
    guest: impl Duplex + 'static,
) -> Result<()> {
    let addresses = egress.resolve(&target.host).await?;
    let route = egress.address_guard.choose(addresses.clone())?;
    tokio::select! {
        biased;
        () = egress.until_rules(|rules| !rules.addresses.admit(&addresses)) => bail!(Refused(Reason::Policy)),
        forwarded = forward(egress, target, route, guest) => forwarded,
    }
}

async fn forward(
    egress: &Arc<Egress>,
    target: &Target,
    route: Route,
    mut guest: impl Duplex + 'static,
) -> Result<()> {
    let restricted = egress.rules.borrow().is_restrictive();
    if target.port == HTTP_PORT && (restricted || matches!(route, Route::Proxy(_))) {
        return http::serve(egress, target, guest, http::Origin::plain(route)).await;
    }
    let mut origin = dial(&route, target).await?;
    let mut from_guest = Vec::with_capacity(4096);
    let mut from_origin = Vec::with_capacity(4096);
    // A server that sends first is not speaking TLS.
    let sniffed = tokio::select! {
        biased;
        read = guest.read_buf(&mut from_guest) => match read {
            Ok(_) => sniff_tls(&mut guest, &mut from_guest).await?,
            Err(error) => return Err(error.into()),
        },
        read = origin.read_buf(&mut from_origin) => read.map(|_| Sniffed::NotTls)?,
    };
    let target_is_domain = valid_domain(&target.host).is_some();
    // The host that such traffic names was not checked, so it must end once the rules restrict hosts.
    let is_unchecked = target.port == HTTP_PORT || sniffed == Sniffed::Malformed;
    let reason = if sniffed == Sniffed::Malformed { Reason::NameMismatch } else { Reason::Policy };
    let is_https = match sniffed {
        Sniffed::ClientHello { name: Some(name), may_be_http } if target_is_domain => {
            ensure!(valid_domain(&name).as_ref() == Some(&target.host), Refused(Reason::NameMismatch));
            may_be_http
        }
        _ => false,
    };
    let has_credentials = |rules: &Rules| is_https && rules.headers_for(&target.host).next().is_some();
    if has_credentials(&egress.rules.borrow()) {
        let (reader, writer) = tokio::io::split(guest);
        let replayed = tokio::io::join(Cursor::new(from_guest).chain(reader), writer);
        let guest = egress.authority.acceptor(&target.host)?.accept(replayed).await?;
        return http::serve(egress, target, guest, http::Origin::secure(route, origin)).await;
    }
    let relay = async {
        origin.write_all(&from_guest).await?;
        guest.write_all(&from_origin).await?;
        tokio::try_join!(origin.flush(), guest.flush())?;
        relay(&mut guest, &mut origin).await
    };
    tokio::select! {
        biased;
        () = egress.until_rules(|rules| is_unchecked && rules.is_restrictive()) => bail!(Refused(reason)),
        // Credentials were added for this host. Close, so that the client reconnects and gets them.
        () = egress.until_rules(has_credentials) => Ok(()),
        relayed = relay => Ok(relayed?),
    }
}

/// Keeps reading into `from_guest` while it may be the start of a ClientHello.
async fn sniff_tls(
    guest: &mut (impl tokio::io::AsyncRead + Unpin),
    from_guest: &mut Vec<u8>,
) -> Result<Sniffed> {
    let mut acceptor = Acceptor::default();
    let mut parsed_bytes = 0;
    loop {
        // A TLS record starts with a type from 20 to 24, then major version 3. Any type counts, because a
        // server may skip a record that comes before the hello.
        if !matches!(from_guest[..], [20..=24] | [20..=24, 3, ..]) {
            return Ok(Sniffed::NotTls);
        }
        while parsed_bytes < from_guest.len() {
            let Ok(length @ 1..) = acceptor.read_tls(&mut &from_guest[parsed_bytes..]) else {
                return Ok(Sniffed::Malformed);
            };
            parsed_bytes += length;
            let Ok(accepted) = acceptor.accept() else { return Ok(Sniffed::Malformed) };
            if let Some(hello) = accepted.as_ref().map(|accepted| accepted.client_hello()) {
                let may_be_http = hello
                    .alpn()
                    .is_none_or(|mut offered| offered.any(|protocol| protocol.starts_with(b"http/1.")));
                return Ok(Sniffed::ClientHello { name: hello.server_name().map(String::from), may_be_http });
            }
        }
        if from_guest.len() > HELLO_LIMIT || guest.read_buf(from_guest).await? == 0 {
            return Ok(Sniffed::Malformed);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio_rustls::rustls::ClientConnection;

    use super::*;

    /// The handshake message, without its record's header.
    fn hello() -> Vec<u8> {
        let config = http::client_config().unwrap();
        let mut record = Vec::new();
        ClientConnection::new(config.into(), "a.example".try_into().unwrap())
            .unwrap()
            .write_tls(&mut record)
            .unwrap();
        record.split_off(5)
    }

    /// Also asserts that the bytes read are kept.
    fn sniffed(bytes: &[u8], first: usize) -> Sniffed {
        let (mut from_guest, mut rest) = (bytes[..first].to_vec(), &bytes[first..]);
        let sniffed = futures::executor::block_on(sniff_tls(&mut rest, &mut from_guest)).unwrap();
        assert_eq!([&from_guest, rest].concat(), bytes);
        sniffed
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_name_is_found_however_the_hello_is_cut_and_nothing_may_come_before_it(size in 4..300usize, first in 1..50usize) {
            let record = |piece: &[u8]| [&[22, 3, 1], &(piece.len() as u16).to_be_bytes()[..], piece].concat();
            let records: Vec<_> = hello().chunks(size).flat_map(record).collect();
            prop_assert_eq!(sniffed(&records, first), Sniffed::ClientHello { name: Some("a.example".into()), may_be_http: true });
            let after_alert = [&[21, 3, 1, 0, 2, 1, 90], &records[..]].concat();
            prop_assert_ne!(sniffed(&after_alert, first), Sniffed::NotTls);
            prop_assert_eq!(sniffed(&records[..records.len() - 1], first), Sniffed::Malformed);
            prop_assert_eq!(sniffed(&records[1..], first), Sniffed::NotTls);
        }
    }
}
