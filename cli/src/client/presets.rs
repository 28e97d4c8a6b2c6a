//! The model keys of a ready-made coding agent. Each is read from the user's shell, and stored as an egress
//! credential. The agent gets only a placeholder.

use anyhow::{Context, Result, ensure};
use berm_types::connections::EgressCredentialForm;
use berm_types::environments::Preset;
use url::Url;

use super::api::Api;
use super::reply::Untyped;

const PLACEHOLDER: &str = "added-by-berm";

struct Provider {
    /// The name of the credential.
    name: &'static str,
    key_variable: &'static str,
    /// The Environment's variable that points the agent at another server.
    url_variable: &'static str,
    default_host: &'static str,
    header: &'static str,
    /// What precedes the key in the header.
    prefix: &'static str,
}

const ANTHROPIC: Provider = Provider {
    name: "anthropic",
    key_variable: "ANTHROPIC_API_KEY",
    url_variable: "ANTHROPIC_BASE_URL",
    default_host: "api.anthropic.com",
    header: "x-api-key",
    prefix: "",
};

const OPENAI: Provider = Provider {
    name: "openai",
    key_variable: "OPENAI_API_KEY",
    url_variable: "OPENAI_BASE_URL",
    default_host: "api.openai.com",
    header: "Authorization",
    prefix: "Bearer ",
};

pub struct ModelKeys(Vec<(&'static Provider, EgressCredentialForm)>);

impl ModelKeys {
    /// `variables` are the Environment's. Fails unless the shell has a key that the agent can use.
    pub fn find(preset: Preset, variables: &[(String, String)]) -> Result<Self> {
        let providers: &[&'static Provider] = match preset {
            Preset::ClaudeCode => &[&ANTHROPIC],
            Preset::Codex => &[&OPENAI],
            Preset::Opencode => &[&ANTHROPIC, &OPENAI],
        };
        let mut keys = Vec::new();
        for provider in providers {
            keys.extend(provider.credential(variables)?.map(|credential| (*provider, credential)));
        }
        let names: Vec<_> = providers.iter().map(|provider| provider.key_variable).collect();
        ensure!(!keys.is_empty(), "{preset} needs a key; export it as {}", names.join(" or "));
        Ok(Self(keys))
    }

    pub fn placeholders(&self) -> impl Iterator<Item = (String, String)> {
        self.0.iter().map(|(provider, _)| (provider.key_variable.into(), PLACEHOLDER.into()))
    }

    pub async fn store(&self, api: &Api, environment_path: &str) -> Result<()> {
        for (_, credential) in &self.0 {
            api.post::<Untyped>(&format!("{environment_path}/egress-credentials"), credential).await?;
        }
        Ok(())
    }
}

impl Provider {
    /// `None` if the shell has no key for this provider.
    fn credential(&self, variables: &[(String, String)]) -> Result<Option<EgressCredentialForm>> {
        let Self { key_variable, url_variable, .. } = self;
        let given = |wanted: &str| variables.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| value);
        ensure!(
            given(key_variable).is_none(),
            "--env would show the key to the agent; export {key_variable} instead"
        );
        let key = std::env::var(key_variable).unwrap_or_default();
        if key.trim().is_empty() {
            return Ok(None);
        }
        // A key that is meant for another server must not go to the provider's own.
        let is_for_other_server = given(url_variable).is_none() && std::env::var_os(url_variable).is_some();
        ensure!(
            !is_for_other_server,
            "{url_variable} is set; pass it with --env {url_variable}=URL, or unset it"
        );
        let host = match given(url_variable) {
            Some(url) => {
                let url = Url::parse(url).ok().filter(|url| url.scheme() == "https");
                let domain = url.as_ref().and_then(Url::domain);
                domain
                    .with_context(|| format!("{url_variable} must be an https URL with a host name"))?
                    .into()
            }
            None => self.default_host.into(),
        };
        Ok(Some(EgressCredentialForm {
            name: Some(self.name.into()),
            domains: Some(vec![host]),
            headers: Some([(self.header.into(), format!("{}{}", self.prefix, key.trim()))].into()),
            enabled: None,
        }))
    }
}
