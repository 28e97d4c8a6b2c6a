//! E2B's network settings, and their translation into a network policy, address rules and header rules.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use axum::http::StatusCode;
use axum::http::uri::Authority;
use berm_core::db::root_key::SecretValues;
use berm_core::engine::sandboxes::Sandbox;
use berm_core::environments;
use berm_core::environments::address_rules::AddressRules;
use berm_core::environments::e2b::{self, E2bSandbox, HeaderRules};
use berm_net::domains::{normalize_domain, normalize_domains};
use berm_types::environments::{NetworkPolicy, PolicyMode};
use berm_types::failure::Failure;
use ipnet::{IpNet, Ipv4Net};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::{find, unsupported, views};
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::Id;
use crate::http::reply::Result;
use crate::state::Api;

/// To E2B, this range stands for all traffic.
const ALL_TRAFFIC: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0));
/// The most entries in each of `allowOut`, `denyOut` and `rules`.
const ENTRY_LIMIT: usize = 500;
const HEADER_BYTES_LIMIT: usize = 128 << 10;

/// The `network` of a new sandbox, or the body of an update.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    allow_public_traffic: Option<bool>,
    pub mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
    egress_proxy: Value,
    https_ports: Value,
    dns_servers: Value,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    headers: Option<SecretValues>,
}

/// What a sandbox may reach, and what is added to its requests.
pub struct Egress {
    pub policy: NetworkPolicy,
    pub addresses: AddressRules,
    pub header_rules: HeaderRules,
}

impl Check for Network {
    fn check(&self) -> Checked {
        unsupported::field("egressProxy", &self.egress_proxy)?;
        unsupported::field("httpsPorts", &self.https_ports)?;
        unsupported::field("dnsServers", &self.dns_servers)?;
        let rule = "cannot be false, because berm reaches every port through the sandbox's loopback address";
        check::require(self.expose_localhost_ports != Some(false), "exposeLocalhostPorts", rule)?;

        let is_host =
            |mask: &String| mask.len() <= 255 && mask.replace("${PORT}", "1").parse::<Authority>().is_ok();
        let rule = "must be a host name, in which `${PORT}` may stand for the port";
        check::require(self.mask_request_host.as_ref().is_none_or(is_host), "maskRequestHost", rule)
    }
}

impl Network {
    pub fn is_public(&self, api: &Api) -> Result<bool, Failure> {
        let is_permitted = api.settings.e2b_public_ports;
        let rule = "cannot be true, because the operator has turned public ports off";
        check::require(is_permitted || self.allow_public_traffic != Some(true), "allowPublicTraffic", rule)?;
        Ok(self.allow_public_traffic.unwrap_or(is_permitted))
    }

    /// `allow_internet_access` is the field beside `network` in a new sandbox. An allowed entry wins over a
    /// denied entry.
    pub fn egress(&self, allow_internet_access: Option<bool>) -> Result<Egress, Failure> {
        let (allowed, domains) = ranges_and_domains("allowOut", &self.allow_out)?;
        let (mut denied, denied_domains) = ranges_and_domains("denyOut", &self.deny_out)?;
        check::require(denied_domains.is_empty(), "denyOut", "takes only IP addresses and CIDR ranges")?;
        if [allow_internet_access, self.allow_internet_access].contains(&Some(false)) {
            denied.push(ALL_TRAFFIC);
        }
        let denies_all = denied.contains(&ALL_TRAFFIC);
        let rule = "can name a domain only if `denyOut` has ALL_TRAFFIC (0.0.0.0/0)";
        check::require(denies_all || domains.is_empty(), "allowOut", rule)?;

        let (policy, addresses) = if allowed.contains(&ALL_TRAFFIC) {
            (NetworkPolicy::default(), AddressRules::default())
        } else if denies_all {
            let policy = NetworkPolicy { mode: PolicyMode::BlockAll, domain_exceptions: domains };
            (policy, AddressRules { allowed, denied: Vec::new() })
        } else {
            (NetworkPolicy::default(), AddressRules { allowed, denied })
        };
        Ok(Egress { policy, addresses, header_rules: self.header_rules()? })
    }

    fn header_rules(&self) -> Result<HeaderRules, Failure> {
        let mut header_rules = HeaderRules::new();
        for (domain, rules) in self.rules.iter().flatten() {
            let field = format!("rules.{domain}");
            let domain = normalize_domain(domain).ok_or_else(|| {
                Failure::invalid(format!(
                    "`{field}` must be a domain, or a wildcard such as `*.example.com`."
                ))
            })?;
            let headers = header_rules.entry(domain).or_default();
            headers.extend(rules.iter().filter_map(|rule| rule.transform.clone()?.headers).flatten());
            check::headers(&field, headers)?;
            let has_placeholder = headers.values().any(|value| value.contains("${e2b."));
            check::require(
                !has_placeholder,
                &field,
                "has a `${e2b.` placeholder, which berm cannot fill in",
            )?;
        }
        let bytes: usize = header_rules.values().map(check::total_bytes).sum();
        let is_within_limits = header_rules.len() <= ENTRY_LIMIT && bytes <= HEADER_BYTES_LIMIT;
        check::require(is_within_limits, "rules", "must have at most 500 domains, and 128 KiB of headers")?;
        Ok(header_rules)
    }
}

fn ranges_and_domains(
    field: &str,
    entries: &Option<Vec<String>>,
) -> Result<(Vec<IpNet>, Vec<String>), Failure> {
    let entries = entries.as_deref().unwrap_or_default();
    check::require(entries.len() <= ENTRY_LIMIT, field, format!("must have at most {ENTRY_LIMIT} entries"))?;
    let mut ranges = Vec::new();
    let mut domains = Vec::new();
    for entry in entries.iter().map(|entry| entry.trim()) {
        match entry.parse::<IpNet>().ok().or(entry.parse::<IpAddr>().ok().map(IpNet::from)) {
            Some(range) => ranges.push(range.trunc()),
            None if normalize_domain(entry).is_some() => domains.push(entry.into()),
            None => {
                return Err(Failure::invalid(format!(
                    "`{field}` has {entry:?}, which is no address, range or domain."
                )));
            }
        }
    }
    Ok((ranges, normalize_domains(&domains)))
}

/// Replaces all rules for outbound traffic, and responds once the new rules are enforced.
pub async fn replace(Id(id): Id<String>, request: Mutation<Network>) -> Result<StatusCode> {
    let Mutation { caller, body, .. } = &request;
    check::require(body.allow_public_traffic.is_none(), "allowPublicTraffic", "cannot be changed")?;
    check::require(body.mask_request_host.is_none(), "maskRequestHost", "cannot be changed")?;
    let egress = body.egress(None)?;
    let sandbox = find(caller, &id).await?;
    let replace = async |db: &mut PgConnection, locked: &Sandbox| {
        environments::replace_network_policy(db, locked, &egress.policy, &egress.addresses).await?;
        e2b::replace_header_rules(db, &caller.api.key, locked, &egress.header_rules).await
    };
    request.change_rules(sandbox.environment_id.as_str(), &id, replace).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The sandbox's `allowOut` and `denyOut`.
fn allowed_and_denied(sandbox: &E2bSandbox) -> (Vec<String>, Vec<String>) {
    let mut allowed: Vec<_> = sandbox.address_rules.allowed.iter().map(IpNet::to_string).collect();
    let mut denied: Vec<_> = sandbox.address_rules.denied.iter().map(IpNet::to_string).collect();
    let domains = sandbox.network_policy.domain_exceptions.clone();
    match sandbox.network_policy.mode {
        PolicyMode::AllowAll => denied.extend(domains),
        PolicyMode::BlockAll => {
            allowed.extend(domains);
            denied.push(ALL_TRAFFIC.to_string());
        }
    }
    (allowed, denied)
}

pub fn is_cut_off(sandbox: &E2bSandbox) -> bool {
    matches!(sandbox.network_policy.mode, PolicyMode::BlockAll) && allowed_and_denied(sandbox).0.is_empty()
}

/// Leaves out `rules`, whose headers are secret.
pub fn describe(api: &Api, sandbox: &E2bSandbox) -> Value {
    let (allowed, denied) = allowed_and_denied(sandbox);
    let is_public = views::has_public_ports(api, sandbox);
    let mut network = json!({ "allowOut": allowed, "denyOut": denied, "allowPublicTraffic": is_public });
    if let Some(mask) = &sandbox.host_mask {
        network["maskRequestHost"] = mask.as_str().into();
    }
    network
}
