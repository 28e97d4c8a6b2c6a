//! Grants or refuses what a guest wants of the network. Names are resolved here, and only those
//! that its rules allow.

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
use berm_net::domains::normal_domain;
use berm_protocol::agent::NetworkRequest;
use berm_protocol::link::Duplex;
use berm_sandbox_os::interceptor::{CONNECTION_LIMIT, Interceptor, LOOKUP_LIMIT};
use berm_types::events::Reason;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;

pub use self::certificate_authority::Authority;
use crate::agent::Agent;

/// Within this time a refusal is reported once, and at most so many different ones are.
const REPORT_EVERY: Duration = Duration::from_secs(60);
const REPORT_LIMIT: usize = 30;

/// What ended a connection on purpose.
#[derive(Debug, thiserror::Error)]
#[error("it was refused: {0}")]
struct Refused(Reason);

/// One sandbox's way out.
pub struct Egress {
    address_guard: Arc<AddressGuard>,
    authority: Authority,
    pub rules: watch::Sender<Rules>,
    lookups: Arc<Semaphore>,
    reports: mpsc::Sender<(Reason, String)>,
    reported: Mutex<HashMap<String, Instant>>,
}

impl Egress {
    /// Also returns the refusals to record, each with its target.
    pub fn new(
        address_guard: AddressGuard,
        authority: Authority,
    ) -> (Arc<Self>, mpsc::Receiver<(Reason, String)>) {
        let ((reports, refusals), rules) = (mpsc::channel(REPORT_LIMIT), watch::Sender::new(Rules::closed()));
        let lookups = Arc::new(Semaphore::new(upstream::LOOKUPS_AT_ONCE));
        (
            Arc::new(Self {
                address_guard: address_guard.into(),
                authority,
                rules,
                lookups,
                reports,
                reported: Mutex::default(),
            }),
            refusals,
        )
    }

    /// Takes wishes from the interceptor if the worker keeps that, and else from the agent, until the guest
    /// ends. Dropping it ends every connection.
    pub async fn serve(
        self: Arc<Self>,
        interceptor: Option<Arc<Interceptor>>,
        agent: Arc<Agent>,
    ) -> Result<()> {
        let mut tasks = JoinSet::new();
        loop {
            let (wish, stream) = match &interceptor {
                Some(interceptor) => interceptor.next().await,
                None => agent.next_network_request().await?,
            };
            while tasks.try_join_next().is_some() {}
            // An agent that keeps to its own limits never gets this far.
            if tasks.len() >= CONNECTION_LIMIT + LOOKUP_LIMIT {
                self.report(Reason::ConnectionLimit, "a connection");
                continue;
            }
            match wish {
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

    async fn look_up(self: Arc<Self>, name: String, mut verdict: Box<dyn Duplex>) {
        let Some(name) = plain_name(&name) else { return };
        let judged = async {
            anyhow::ensure!(self.rules.borrow().allow(&name), Refused(Reason::Policy));
            self.route(&name).await
        };
        match judged.await {
            Ok(_) => drop(verdict.write_u8(1).await),
            Err(error) => self.explain(&error, &name),
        }
        verdict.shutdown().await.ok();
    }

    async fn connect(self: Arc<Self>, host: String, port: u16, guest: Box<dyn Duplex>) {
        let Some(host) = host.parse::<std::net::Ipv4Addr>().map(|_| host.clone()).ok().or(plain_name(&host))
        else {
            return;
        };
        metrics::counter!("berm_egress_connections_total").increment(1);
        let target = Target { host, port };
        if let Err(error) = connection::carry(&self, &target, guest).await {
            self.explain(&error, &target.to_string());
        }
    }

    /// Resolves once `holds` does, now or after a change.
    async fn until(&self, holds: impl Fn(&Rules) -> bool) {
        self.rules.subscribe().wait_for(holds).await.ok();
    }

    fn explain(&self, error: &anyhow::Error, target: &str) {
        match (error.downcast_ref(), error.downcast_ref()) {
            (Some(Refused(reason)), _) => self.report(*reason, target),
            (_, Some(NoRoute::Private)) => self.report(Reason::PrivateAddress, target),
            _ => tracing::debug!(target, "egress failed: {error:#}"),
        }
    }

    fn report(&self, reason: Reason, target: &str) {
        metrics::counter!("berm_egress_refusals_total", "reason" => reason.as_str()).increment(1);
        let (mut reported, refusal) =
            (self.reported.lock().unwrap_or_else(PoisonError::into_inner), format!("{reason} {target}"));
        reported.retain(|_, at| at.elapsed() < REPORT_EVERY);
        if reported.len() < REPORT_LIMIT && !reported.contains_key(&refusal) {
            reported.insert(refusal, Instant::now());
            self.reports.try_send((reason, target.into())).ok();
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

/// What a guest calls a name is checked before it gets into a lookup, a request or an event.
fn plain_name(text: &str) -> Option<String> {
    Some(text).filter(|text| text.len() <= 255 && !text.contains('*')).and_then(normal_domain)
}
