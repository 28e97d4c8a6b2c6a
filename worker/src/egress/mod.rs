//! The egress proxy: allows or refuses a guest's DNS lookups and connections. The worker resolves names
//! itself, and only names that the sandbox's rules allow.

mod certificate_authority;
mod connection;
mod http;
mod upstream;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use berm_core::environments::network_rules::Rules;
use berm_net::address_guard::{AddressGuard, NoRoute};
use berm_net::domains::normalize_domain;
use berm_protocol::agent::NetworkRequest;
use berm_protocol::link::Duplex;
use berm_sandbox_os::interceptor::{CONNECTION_LIMIT, Interceptor, LOOKUP_LIMIT};
use berm_types::events::Reason;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;

pub use self::certificate_authority::CertificateAuthority;
use crate::agent::Agent;

/// In each period, a refusal is reported once, and at most [`REPORT_LIMIT`] different refusals are reported.
const REPORT_EVERY: Duration = Duration::from_secs(60);
const REPORT_LIMIT: usize = 30;

/// The error of a lookup, connection or request that was refused on purpose.
#[derive(Debug, thiserror::Error)]
#[error("it was refused: {0}")]
struct Refused(Reason);

/// A refusal to record in the sandbox's events.
pub struct Refusal {
    pub reason: Reason,
    pub target: String,
}

/// The egress proxy of one sandbox.
pub struct Egress {
    address_guard: AddressGuard,
    authority: CertificateAuthority,
    pub rules: watch::Sender<Rules>,
    lookups: Arc<Semaphore>,
    reports: mpsc::Sender<Refusal>,
    reported: Mutex<HashMap<String, Instant>>,
}

impl Egress {
    /// Also returns the refusals, for the caller to record.
    pub fn new(
        address_guard: AddressGuard,
        authority: CertificateAuthority,
    ) -> (Arc<Self>, mpsc::Receiver<Refusal>) {
        let (reports, refusals) = mpsc::channel(REPORT_LIMIT);
        let egress = Self {
            address_guard,
            authority,
            rules: watch::Sender::new(Rules::closed()),
            lookups: Arc::new(Semaphore::new(upstream::LOOKUPS_AT_ONCE)),
            reports,
            reported: Mutex::default(),
        };
        (Arc::new(egress), refusals)
    }

    /// Serves network requests until the guest ends. They come from `interceptor` if the worker runs it, and
    /// otherwise from the agent. Dropping the future closes every connection.
    pub async fn serve(
        self: Arc<Self>,
        interceptor: Option<Arc<Interceptor>>,
        agent: Arc<Agent>,
    ) -> Result<()> {
        let mut tasks = JoinSet::new();
        loop {
            let (request, stream) = match &interceptor {
                Some(interceptor) => interceptor.next().await,
                None => agent.next_network_request().await?,
            };
            while tasks.try_join_next().is_some() {}
            // Only an agent that ignores its own limits reaches this limit.
            if tasks.len() >= CONNECTION_LIMIT + LOOKUP_LIMIT {
                self.report(Reason::ConnectionLimit, "a connection");
                continue;
            }
            match request {
                NetworkRequest::Lookup(name) => tasks.spawn(self.clone().look_up(name, stream)),
                NetworkRequest::Connect { host, port } => {
                    tasks.spawn(self.clone().connect(host, port, stream))
                }
                NetworkRequest::Overflow => {
                    self.report(Reason::ConnectionLimit, "a connection");
                    continue;
                }
            };
        }
    }

    /// Writes one byte to `verdict` if the name is allowed and has a route, and nothing otherwise.
    async fn look_up(self: Arc<Self>, name: String, mut verdict: Box<dyn Duplex>) {
        let Some(name) = valid_domain(&name) else { return };
        let routing = async {
            anyhow::ensure!(self.rules.borrow().allow(&name), Refused(Reason::Policy));
            let addresses = self.resolve(&name).await?;
            self.address_guard.choose(addresses.clone())?;
            anyhow::ensure!(self.rules.borrow().addresses.admit(&addresses), Refused(Reason::Policy));
            Ok(())
        };
        match routing.await {
            Ok(()) => {
                verdict.write_u8(1).await.ok();
            }
            Err(error) => self.report_error(&error, &name),
        }
        verdict.shutdown().await.ok();
    }

    async fn connect(self: Arc<Self>, host: String, port: u16, guest: Box<dyn Duplex>) {
        let is_address = host.parse::<std::net::Ipv4Addr>().is_ok();
        let host = if is_address { Some(host) } else { valid_domain(&host) };
        let Some(host) = host else { return };
        metrics::counter!("berm_egress_connections_total").increment(1);
        let target = Target { host, port };
        if let Err(error) = connection::proxy(&self, &target, guest).await {
            self.report_error(&error, &target.to_string());
        }
    }

    /// Resolves once the rules meet `condition`, at once or after a change.
    async fn until_rules(&self, condition: impl Fn(&Rules) -> bool) {
        self.rules.subscribe().wait_for(condition).await.ok();
    }

    /// Reports an error that is a refusal, and logs any other error.
    fn report_error(&self, error: &anyhow::Error, target: &str) {
        match (error.downcast_ref(), error.downcast_ref()) {
            (Some(Refused(reason)), _) => self.report(*reason, target),
            (_, Some(NoRoute::Private)) => self.report(Reason::PrivateAddress, target),
            _ => tracing::debug!(target, "egress failed: {error:#}"),
        }
    }

    fn report(&self, reason: Reason, target: &str) {
        metrics::counter!("berm_egress_refusals_total", "reason" => reason.as_str()).increment(1);
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        let refusal = format!("{reason} {target}");
        reported.retain(|_, at| at.elapsed() < REPORT_EVERY);
        if reported.len() < REPORT_LIMIT && !reported.contains_key(&refusal) {
            reported.insert(refusal, Instant::now());
            self.reports.try_send(Refusal { reason, target: target.into() }).ok();
        }
    }
}

struct Target {
    /// A name in normal form, or an IPv4 address.
    host: String,
    port: u16,
}

impl std::fmt::Display for Target {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// Validates and normalizes a domain name from a guest, before it is used in a lookup, a request or an event.
fn valid_domain(text: &str) -> Option<String> {
    if text.len() > 255 || text.contains('*') {
        return None;
    }
    normalize_domain(text)
}
