use berm_net::domains::normalize_domains;
use berm_types::connections::{EgressCredential, EgressCredentialForm};
use berm_types::failure::Failure;

use super::{Definition, Form, required};
use crate::http::check;

impl Form for EgressCredentialForm {
    type Settings = EgressCredential;

    fn complete(
        &self,
        old: Option<Definition<EgressCredential>>,
    ) -> Result<Definition<EgressCredential>, Failure> {
        let enabled = self.enabled.or(old.as_ref().map(|old| old.settings.enabled)).unwrap_or(true);
        let (name, domains, headers) = match old {
            Some(old) => (Some(old.name), Some(old.settings.domains), Some(old.secrets)),
            None => (None, None, None),
        };
        let domains = required("domains", &self.domains, domains)?;
        let headers = required("headers", &self.headers, headers)?;
        check::require(!domains.is_empty(), "domains", "must not be empty")?;
        check::domains("domains", &domains)?;
        check::require(!headers.is_empty(), "headers", "must not be empty")?;
        super::check_size("headers", &headers)?;
        check::headers("headers", &headers)?;
        Ok(Definition {
            name: required("name", &self.name, name)?,
            settings: EgressCredential { domains: normalize_domains(&domains), enabled },
            secrets: headers,
        })
    }
}

super::connection_routes!(
    EgressCredentialForm, EgressCredential,
    "/v1/environments/{id}/egress-credentials", "/v1/environments/{id}/egress-credentials/{credentialId}",
    create_egress_credential list_egress_credentials get_egress_credential change_egress_credential delete_egress_credential
);
