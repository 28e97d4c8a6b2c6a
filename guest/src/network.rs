//! The files and environment variables that direct programs to the interceptor, and a MicroVM's side of the
//! relay between the interceptor and the worker.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use berm_protocol::agent::{Input, Prepare, Reply};
use berm_protocol::link::{Channel, relay};
use berm_sandbox_os::interceptor::{Interceptor, NAME_SERVER};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const HOSTS: &str = "/etc/hosts";
const CA_CERTIFICATE: &str = "/run/berm/authority.pem";
/// When `update-ca-certificates` rebuilds the system bundle, it takes berm's certificate from this path.
const LOCAL_CA_CERTIFICATE: &str = "/usr/local/share/ca-certificates/berm.crt";
/// The system's trusted certificates on Red Hat's distributions.
const RED_HAT_BUNDLE: &str = "/etc/pki/tls/certs/ca-bundle.crt";
/// The system's trusted certificates on all other distributions.
const DEFAULT_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

fn system_bundle() -> &'static str {
    if Path::new(RED_HAT_BUNDLE).exists() { RED_HAT_BUNDLE } else { DEFAULT_BUNDLE }
}

/// Sets the name server, names `localhost` and installs the CA certificate. Writes only what is missing, and
/// ignores errors, because a sandbox whose volume is full must still start.
pub fn prepare(sandbox: &Prepare) {
    let resolver = format!("nameserver {NAME_SERVER}\n");
    if fs::read_to_string(RESOLV_CONF).ok().as_ref() != Some(&resolver) {
        fs::remove_file(RESOLV_CONF).ok();
        append_if_missing(RESOLV_CONF, &resolver).ok();
    }
    // Images from registries often have an empty file or none, because Docker supplies it.
    if !fs::metadata(HOSTS).is_ok_and(|hosts| hosts.len() > 0) {
        append_if_missing(HOSTS, "127.0.0.1 localhost\n::1 localhost\n").ok();
    }
    if let Some(certificate) = &sandbox.ca_certificate {
        for path in [CA_CERTIFICATE, LOCAL_CA_CERTIFICATE, system_bundle()] {
            append_if_missing(path, certificate).ok();
        }
    }
}

fn append_if_missing(path: &str, text: &str) -> io::Result<()> {
    let content = fs::read(path).unwrap_or_default();
    if String::from_utf8_lossy(&content).contains(text) {
        return Ok(());
    }
    if let Some(parent) = Path::new(path).parent() {
        fs::create_dir_all(parent)?;
    }
    let separator = if content.last().is_some_and(|last| *last != b'\n') { "\n" } else { "" };
    File::options().create(true).append(true).open(path)?.write_all([separator, text].concat().as_bytes())
}

/// Environment variables that make programs with a certificate store of their own trust berm's CA.
pub fn trust_variables(sandbox: &Prepare) -> Vec<(&'static str, &'static str)> {
    if sandbox.ca_certificate.is_none() {
        return Vec::new();
    }
    vec![
        ("SSL_CERT_FILE", system_bundle()),
        ("REQUESTS_CA_BUNDLE", system_bundle()),
        ("NODE_EXTRA_CA_CERTS", CA_CERTIFICATE),
    ]
}

/// Hands the guest's next network request to the worker, and relays that request's stream.
pub async fn relay_next_request(interceptor: &Interceptor, mut channel: Channel) -> Result<()> {
    let (request, mut stream) = tokio::select! {
        next = interceptor.next() => next,
        _ = channel.receive::<Input>() => return Ok(()),
    };
    channel.send(&Reply::NetworkRequest(request)).await?;
    Ok(relay(&mut channel, &mut stream).await?)
}
