//! An Environment's mutable settings. Changing them never waits for a job.

use axum::response::Response;
use berm_core::environments::address_rules::AddressRules;
use berm_core::environments::{self, Changes, lifetime};
use berm_types::envelopes::Data;
use berm_types::environments::{Environment, EnvironmentChanges, Harness, NetworkPolicy, NewLabels};
use berm_types::id::EnvironmentId;
use utoipa_axum::routes;

use super::environments::{check_lifetime, normalized, read};
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::Id;
use crate::http::reply::Result;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(change_environment))
        .routes(routes!(replace_labels))
        .routes(routes!(replace_network_policy))
}

impl Check for Harness {
    fn check(&self) -> Checked {
        let has_one = self.command.is_some() != self.preset.is_some();
        check::require(has_one, "harness", "must have a `command` or a `preset`, and not both")?;
        self.command.iter().try_for_each(|command| check::length("harness.command", command, 1..=32_000))
    }
}

impl Check for NetworkPolicy {
    fn check(&self) -> Checked {
        check::domains("domainExceptions", &self.domain_exceptions)
    }
}

impl Check for EnvironmentChanges {
    fn check(&self) -> Checked {
        self.name.as_deref().map_or(Ok(()), check::name)?;
        self.env.iter().flatten().try_for_each(|env| check::variables("env", env))?;
        self.user.iter().flatten().try_for_each(|user| check::user(user))?;
        check_lifetime(self.ttl_seconds.flatten())?;
        self.harness.iter().flatten().try_for_each(Check::check)
    }
}

/// Change an Environment's name, harness, variables, default user or lifetime
#[utoipa::path(
    patch, path = "/v1/environments/{id}", tag = "Environments", request_body = EnvironmentChanges,
    responses((status = 200, body = Data<Environment>))
)]
async fn change_environment(
    Id(id): Id<EnvironmentId>,
    request: Mutation<EnvironmentChanges>,
) -> Result<Response> {
    let EnvironmentChanges { name, harness, env, user, ttl_seconds } = &request.body;
    let changes = Changes {
        name: name.as_deref(),
        harness: harness.as_ref().map(Option::as_ref),
        env: env.clone().map(Option::unwrap_or_default),
        user: user.as_ref().map(Option::as_deref),
    };
    let receipt = request
        .change(id.as_str(), &id, async |db, sandbox| {
            if let Some(seconds) = *ttl_seconds {
                lifetime::set(db, sandbox, seconds).await?;
            }
            environments::change(db, sandbox, changes).await
        })
        .await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}

/// Replace an Environment's network policy, and respond once the new policy is enforced
#[utoipa::path(
    put, path = "/v1/environments/{id}/network-policy", tag = "Environments", request_body = NetworkPolicy,
    responses((status = 200, body = Data<Environment>))
)]
async fn replace_network_policy(
    Id(id): Id<EnvironmentId>,
    request: Mutation<NetworkPolicy>,
) -> Result<Response> {
    let policy = normalized(&request.body);
    let receipt = request
        .change_rules(id.as_str(), &id, async |db, sandbox| {
            environments::replace_network_policy(db, sandbox, &policy, &AddressRules::default()).await
        })
        .await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}

impl Check for NewLabels {
    fn check(&self) -> Checked {
        check::within("labelsRevision", Some(self.labels_revision), 0..=i32::MAX.into())?;
        check::labels(&self.labels)
    }
}

/// Replace an Environment's labels
#[utoipa::path(
    put, path = "/v1/environments/{id}/labels", tag = "Environments", request_body = NewLabels,
    responses((status = 200, body = Data<Environment>))
)]
async fn replace_labels(Id(id): Id<EnvironmentId>, request: Mutation<NewLabels>) -> Result<Response> {
    let NewLabels { labels, labels_revision } = &request.body;
    let receipt = request
        .change(id.as_str(), &id, async |db, sandbox| {
            environments::replace_labels(db, sandbox, labels, *labels_revision).await
        })
        .await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}
