//! The files and variables that lead programs to the interceptor, and a MicroVM's side of its relay.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use berm_protocol::agent::{Input, Prepare, Reply};
use berm_protocol::link::{Channel, relay};
use berm_sandbox_os::interceptor::{Interceptor, NAME_SERVER};

const RESOLVER: &str = "/etc/resolv.conf";
const AUTHORITY: &str = "/run/berm/authority.pem";
/// From here `update-ca-certificates` puts it back into the bundle.
const LOCAL_AUTHORITY: &str = "/usr/local/share/ca-certificates/berm.crt";
/// The system's trusted certificates: on Red Hat's distributions, and on the others.
const BUNDLES: [&str; 2] = ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/certs/ca-certificates.crt"];

fn bundle() -> &'static str {
    BUNDLES[usize::from(!Path::new(BUNDLES[0]).exists())]
}

/// Writes only what is not there yet. A sandbox whose volume has no room for it must still start.
pub fn prepare(sandbox: &Prepare) {
    let resolver = format!("nameserver {NAME_SERVER}\n");
    if fs::read_to_string(RESOLVER).ok().as_ref() != Some(&resolver) {
        fs::remove_file(RESOLVER).ok();
        include(RESOLVER, &resolver).ok();
    }
    if let Some(authority) = &sandbox.authority {
        [AUTHORITY, LOCAL_AUTHORITY, bundle()].iter().for_each(|path| drop(include(path, authority)));
    }
}

fn include(path: &str, text: &str) -> io::Result<()> {
    let content = fs::read(path).unwrap_or_default();
    if String::from_utf8_lossy(&content).contains(text) {
        return Ok(());
    }
    Path::new(path).parent().map_or(Ok(()), fs::create_dir_all)?;
    let separator = if content.last().is_some_and(|last| *last != b'\n') { "\n" } else { "" };
    File::options().create(true).append(true).open(path)?.write_all([separator, text].concat().as_bytes())
}

/// For programs that bring certificates of their own.
pub fn trust_variables(sandbox: &Prepare) -> Vec<(&'static str, &'static str)> {
    let variables = |_| {
        vec![
            ("SSL_CERT_FILE", bundle()),
            ("REQUESTS_CA_BUNDLE", bundle()),
            ("NODE_EXTRA_CA_CERTS", AUTHORITY),
        ]
    };
    sandbox.authority.as_ref().map(variables).unwrap_or_default()
}

/// Hands the guest's next wish to the worker, and relays its stream.
pub async fn offer(interceptor: &Interceptor, mut channel: Channel) -> Result<()> {
    let (wish, mut stream) = tokio::select! {
        next = interceptor.next() => next,
        _ = channel.receive::<Input>() => return Ok(()),
    };
    channel.send(&Reply::NetworkRequest(wish)).await?;
    Ok(relay(&mut channel, &mut stream).await?)
}
