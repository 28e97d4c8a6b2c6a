use std::collections::BTreeMap;

use berm_core::environments::connections::EgressCredential;
use berm_core::failure::Failure;
use berm_core::network::normal_domains;
use serde::Deserialize;
use utoipa::ToSchema;

use super::{Form, Whole, required};
use crate::http::check;

/// A new one needs all but `enabled`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct EgressCredentialForm {
    name: Option<String>,
    /// Exact names, or wildcards such as `*.example.com`.
    domains: Option<Vec<String>>,
    #[schema(write_only)]
    headers: Option<BTreeMap<String, String>>,
    #[schema(default = true)]
    enabled: Option<bool>,
}

impl Form for EgressCredentialForm {
    type Settings = EgressCredential;

    fn complete(&self, old: Option<Whole<EgressCredential>>) -> Result<Whole<EgressCredential>, Failure> {
        let enabled = self.enabled.or(old.as_ref().map(|(_, old, _)| old.enabled)).unwrap_or(true);
        let (name, (domains, headers)) = old.map_or_else(Default::default, |(name, old, headers)| {
            (Some(name), (Some(old.domains), Some(headers)))
        });
        let (domains, headers) =
            (required("domains", &self.domains, domains)?, required("headers", &self.headers, headers)?);
        check::require(!domains.is_empty(), "domains", "must not be empty")?;
        check::domains("domains", &domains)?;
        check::require(!headers.is_empty(), "headers", "must not be empty")?;
        super::check_size("headers", &headers).and(super::check_headers("headers", &headers))?;
        Ok((
            required("name", &self.name, name)?,
            EgressCredential { domains: normal_domains(&domains), enabled },
            headers,
        ))
    }
}

super::connection_routes!(
    EgressCredentialForm, EgressCredential,
    "/v1/environments/{id}/egress-credentials", "/v1/environments/{id}/egress-credentials/{credentialId}",
    create_egress_credential list_egress_credentials get_egress_credential change_egress_credential delete_egress_credential
);
