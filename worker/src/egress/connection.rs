//! One TCP connection of a guest. Its bytes pass as they are, unless it is HTTPS to a host that has
//! credentials, or plain HTTP that has to be checked or given to a proxy.

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berm_net::address_guard::Route;
use berm_protocol::link::{Duplex, relay};
use berm_types::events::Reason;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::rustls::server::Acceptor;

use super::upstream::dial;
use super::{Egress, Refused, Target, http, plain_name};
use crate::idle_timeout;

const HTTP_PORT: u16 = 80;
const HELLO_LIMIT: usize = 64 << 10;

/// What a client's first bytes show.
#[derive(Debug, PartialEq)]
enum Opening {
    NotTls,
    /// It looks like TLS, and is no ClientHello that can be read.
    Garbled,
    Hello {
        name: Option<String>,
        may_be_http: bool,
    },
}

pub async fn carry(egress: &Arc<Egress>, target: &Target, guest: Box<dyn Duplex>) -> Result<()> {
    let (guest, silence) = idle_timeout::watch(guest, Duration::MAX);
    tokio::select! {
        biased;
        () = egress.until(|rules| !rules.allow(&target.host)) => bail!(Refused(Reason::Policy)),
        carried = pass(egress, target, guest) => carried,
        () = silence => Ok(()),
    }
}

async fn pass(egress: &Arc<Egress>, target: &Target, mut guest: impl Duplex + 'static) -> Result<()> {
    let (route, restricted) = (egress.route(&target.host).await?, egress.rules.borrow().restrict());
    if target.port == HTTP_PORT && (restricted || matches!(route, Route::Proxy(_))) {
        return http::serve(egress, target, guest, http::Origin::plain(route)).await;
    }
    let (mut origin, mut sent, mut greeting) =
        (dial(&route, target).await?, Vec::with_capacity(4096), Vec::with_capacity(4096));
    // No TLS server speaks first.
    let opening = tokio::select! {
        biased;
        read = guest.read_buf(&mut sent) => match read {
            Ok(_) => read_opening(&mut guest, &mut sent).await?,
            Err(error) => return Err(error.into()),
        },
        read = origin.read_buf(&mut greeting) => read.map(|_| Opening::NotTls)?,
    };
    let is_name = plain_name(&target.host).is_some();
    let is_unchecked = target.port == HTTP_PORT || opening == Opening::Garbled;
    let reason = if opening == Opening::Garbled { Reason::NameMismatch } else { Reason::Policy };
    let is_https = match opening {
        Opening::Hello { name: Some(name), may_be_http } if is_name => {
            ensure!(plain_name(&name).as_ref() == Some(&target.host), Refused(Reason::NameMismatch));
            may_be_http
        }
        _ => false,
    };
    let has_credentials = |rules: &berm_core::environments::network_rules::Rules| {
        is_https && rules.headers_for(&target.host).next().is_some()
    };
    if has_credentials(&egress.rules.borrow()) {
        let (reader, writer) = tokio::io::split(guest);
        let replayed = tokio::io::join(Cursor::new(sent).chain(reader), writer);
        let guest = egress.authority.acceptor(&target.host)?.accept(replayed).await?;
        return http::serve(egress, target, guest, http::Origin::secure(route, origin)).await;
    }
    let relay = async {
        origin.write_all(&sent).await?;
        guest.write_all(&greeting).await?;
        tokio::try_join!(origin.flush(), guest.flush())?;
        relay(&mut guest, &mut origin).await
    };
    tokio::select! {
        biased;
        () = egress.until(|rules| is_unchecked && rules.restrict()) => bail!(Refused(reason)),
        // The client then connects again, and gets them.
        () = egress.until(has_credentials) => Ok(()),
        relayed = relay => Ok(relayed?),
    }
}

/// Reads on for as long as `sent` may be the start of a ClientHello.
async fn read_opening(
    guest: &mut (impl tokio::io::AsyncRead + Unpin),
    sent: &mut Vec<u8>,
) -> Result<Opening> {
    let (mut acceptor, mut fed) = (Acceptor::default(), 0);
    loop {
        // A record of any type counts, because a server may skip one that comes before the hello.
        if !matches!(sent[..], [20..=24] | [20..=24, 3, ..]) {
            return Ok(Opening::NotTls);
        }
        while fed < sent.len() {
            let Ok(length @ 1..) = acceptor.read_tls(&mut &sent[fed..]) else { return Ok(Opening::Garbled) };
            fed += length;
            let Ok(accepted) = acceptor.accept() else { return Ok(Opening::Garbled) };
            if let Some(hello) = accepted.as_ref().map(|accepted| accepted.client_hello()) {
                let may_be_http = hello
                    .alpn()
                    .is_none_or(|mut offered| offered.any(|protocol| protocol.starts_with(b"http/1.")));
                return Ok(Opening::Hello { name: hello.server_name().map(String::from), may_be_http });
            }
        }
        if sent.len() > HELLO_LIMIT || guest.read_buf(sent).await? == 0 {
            return Ok(Opening::Garbled);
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

    /// Also requires that what was read is kept.
    fn opening(bytes: &[u8], first: usize) -> Opening {
        let (mut sent, mut rest) = (bytes[..first].to_vec(), &bytes[first..]);
        let opening = futures::executor::block_on(read_opening(&mut rest, &mut sent)).unwrap();
        assert_eq!([&sent, rest].concat(), bytes);
        opening
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_name_is_found_however_the_hello_is_cut_and_nothing_may_come_before_it(size in 4..300usize, first in 1..50usize) {
            let record = |piece: &[u8]| [&[22, 3, 1], &(piece.len() as u16).to_be_bytes()[..], piece].concat();
            let records: Vec<_> = hello().chunks(size).flat_map(record).collect();
            prop_assert_eq!(opening(&records, first), Opening::Hello { name: Some("a.example".into()), may_be_http: true });
            let after_alert = [&[21, 3, 1, 0, 2, 1, 90], &records[..]].concat();
            prop_assert_ne!(opening(&after_alert, first), Opening::NotTls);
            prop_assert_eq!(opening(&records[..records.len() - 1], first), Opening::Garbled);
            prop_assert_eq!(opening(&records[1..], first), Opening::NotTls);
        }
    }
}
