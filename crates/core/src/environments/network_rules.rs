//! The hosts that a sandbox may reach and the credentials added to its requests, and how a change reaches its
//! worker.

use std::net::IpAddr;

use anyhow::Result;
use berm_types::environments::{NetworkPolicy, PolicyMode};
use berm_types::id::SandboxId;
use sqlx::PgConnection;

use super::address_rules::AddressRules;
use super::connections;
use super::e2b::{self, HeaderRules};
use crate::db::root_key::{RootKey, SecretValues};
use crate::engine::placement;
use crate::engine::sandboxes::{Profile, Sandbox};
use crate::environments;

/// A sandbox's network rules. A `host` argument is a normalized domain name or an IP address.
#[derive(Default)]
pub struct Rules {
    policy: NetworkPolicy,
    pub addresses: AddressRules,
    /// Unlike a credential, a header rule does not allow its domain.
    header_rules: HeaderRules,
    /// The enabled credentials, oldest first.
    credentials: Vec<Credential>,
}

/// Headers to add to requests for these domains.
struct Credential {
    domains: Vec<String>,
    headers: SecretValues,
}

/// Whether `name` equals one of the domains, or matches a wildcard such as `*.example.com`.
fn covers(domains: &[String], name: &str) -> bool {
    domains.iter().any(|domain| matches(domain, name))
}

fn matches(domain: &str, name: &str) -> bool {
    domain.strip_prefix('*').map_or(domain == name, |suffix| name.ends_with(suffix))
}

impl Rules {
    /// Rules that block everything.
    pub fn closed() -> Self {
        Self {
            policy: NetworkPolicy { mode: PolicyMode::BlockAll, domain_exceptions: Vec::new() },
            ..Self::default()
        }
    }

    /// Loads the rules and clears `rules_changed`. The caller must apply them before committing, because the
    /// commit tells the request that changed them that they are enforced.
    pub async fn load(db: &mut PgConnection, key: &RootKey, sandbox: &Sandbox) -> Result<Self> {
        if sandbox.spec.profile != Profile::Environment {
            return Ok(Self::default());
        }
        if sandbox.rules_changed {
            sqlx::query!("UPDATE sandboxes SET rules_changed = false WHERE id = $1", sandbox.id.as_str())
                .execute(&mut *db)
                .await?;
        }
        let stored = connections::usable_credentials(db, key, &sandbox.owner_id).await?;
        let enabled = stored.into_iter().filter(|credential| credential.settings.enabled);
        let credentials = enabled
            .map(|credential| Credential {
                domains: credential.settings.domains,
                headers: credential.secrets,
            })
            .collect();
        let setup = environments::setup(db, sandbox).await?;
        Ok(Self {
            policy: setup.network_policy,
            addresses: setup.address_rules,
            header_rules: e2b::header_rules(db, key, sandbox).await?,
            credentials,
        })
    }

    /// Whether any domain is denied.
    pub fn is_restrictive(&self) -> bool {
        matches!(self.policy.mode, PolicyMode::BlockAll) || !self.policy.domain_exceptions.is_empty()
    }

    pub fn allow(&self, host: &str) -> bool {
        if let Ok(address) = host.parse::<IpAddr>() {
            // An IP address could belong to any name, including a denied name.
            let is_open = !self.is_restrictive() && !self.addresses.denies(address);
            return is_open || self.addresses.allows_explicitly(address);
        }
        let listed = covers(&self.policy.domain_exceptions, host);
        match self.policy.mode {
            PolicyMode::AllowAll => !listed,
            PolicyMode::BlockAll => listed || self.credentials_for(host).next().is_some(),
        }
    }

    /// A later header replaces an earlier one of the same name.
    pub fn headers_for(&self, host: &str) -> impl Iterator<Item = (&String, &String)> {
        let matching_rules = self.header_rules.iter().filter(|(domain, _)| matches(domain, host));
        let most_specific = matching_rules.max_by_key(|(domain, _)| domain.trim_start_matches('*').len());
        let of_credentials = self.credentials_for(host).map(|credential| &credential.headers);
        of_credentials.chain(most_specific.map(|(_, headers)| headers)).flatten()
    }

    fn credentials_for(&self, host: &str) -> impl Iterator<Item = &Credential> {
        self.credentials.iter().filter(move |credential| covers(&credential.domains, host))
    }

    /// Tells the sandbox's worker to reload the rules.
    pub async fn notify_worker(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
        Self::notify_borrowers(db, sandbox).await?;
        let Some(worker) = &sandbox.worker_id else { return Ok(()) };
        sqlx::query!("UPDATE sandboxes SET rules_changed = true WHERE id = $1", sandbox.id.as_str())
            .execute(&mut *db)
            .await?;
        placement::notify(db, worker, &sandbox.id).await
    }

    /// Does the same for the Environments that use this one's credentials.
    pub(super) async fn notify_borrowers(db: &mut PgConnection, lender: &Sandbox) -> Result<()> {
        let borrowers = sqlx::query!(
            "UPDATE sandboxes SET rules_changed = true
            WHERE id IN (SELECT sandbox_id FROM environments WHERE lender_id = $1) RETURNING id, worker_id",
            lender.owner_id
        );
        for borrower in borrowers.fetch_all(&mut *db).await? {
            if let Some(worker) = &borrower.worker_id {
                placement::notify(db, worker, &borrower.id).await?;
            }
        }
        Ok(())
    }

    /// Whether the latest rules are in force, in the sandbox and in those that borrow its credentials. This is true of a guest that is not running, because it gets
    /// the stored rules before any of its processes runs.
    pub async fn are_enforced(db: &mut PgConnection, sandbox: &SandboxId) -> Result<bool> {
        let query = sqlx::query_scalar!(
            r#"SELECT NOT bool_or(rules_changed AND state IN ('running', 'stopping')) AS "enforced!" FROM sandboxes
            WHERE id IN (
                SELECT $1::text UNION ALL
                SELECT sandbox_id FROM environments WHERE lender_id = (SELECT owner_id FROM sandboxes WHERE id = $1)
            )"#,
            sandbox.as_str()
        );
        Ok(query.fetch_one(db).await?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rules(mode: PolicyMode, listed: &[String], credential: &[String]) -> Rules {
        let credentials = vec![Credential {
            domains: credential.into(),
            headers: SecretValues::from([("A".into(), "b".into())]),
        }];
        Rules {
            policy: NetworkPolicy { mode, domain_exceptions: listed.into() },
            credentials,
            ..Rules::default()
        }
    }

    #[test]
    fn only_the_most_specific_header_rule_applies_and_it_opens_no_domain() {
        let rule = |domain: &str| (domain.to_owned(), SecretValues::from([("Rule".into(), domain.into())]));
        let header_rules = ["*.com", "*.example.com", "a.example.com"].map(rule).into();
        let rules = Rules { header_rules, ..Rules::closed() };
        let applied = |host| rules.headers_for(host).map(|(_, value)| value.as_str()).collect::<Vec<_>>();
        assert_eq!(applied("a.example.com"), ["a.example.com"]);
        assert_eq!(applied("b.a.example.com"), ["*.example.com"]);
        assert_eq!(applied("example.com"), ["*.com"]);
        assert!(applied("example.org").is_empty());
        assert!(!rules.allow("a.example.com"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, ..crate::seeded() })]

        #[test]
        fn a_name_is_judged_by_whole_labels(name in r"([ab]{1,2}\.){0,3}b", listed in prop::collection::vec(r"(\*\.)?([ab]{1,2}\.)?b", 0..3)) {
            let parents: Vec<_> = name.match_indices('.').map(|(at, _)| format!("*{}", &name[at..])).collect();
            let is_listed = listed.iter().any(|domain| *domain == name || parents.contains(domain));
            prop_assert_eq!(rules(PolicyMode::BlockAll, &listed, &[]).allow(&name), is_listed);
            prop_assert_eq!(rules(PolicyMode::BlockAll, &[], &listed).allow(&name), is_listed);
            // A credential opens nothing that a deny list names.
            prop_assert_eq!(rules(PolicyMode::AllowAll, &listed, &listed).allow(&name), !is_listed);
        }

        #[test]
        fn an_address_passes_only_if_nothing_is_denied(address: std::net::IpAddr, listed in prop::collection::vec("[ab]", 0..2)) {
            prop_assert!(!rules(PolicyMode::BlockAll, &listed, &listed).allow(&address.to_string()));
            prop_assert_eq!(rules(PolicyMode::AllowAll, &listed, &[]).allow(&address.to_string()), listed.is_empty());
        }
    }
}
