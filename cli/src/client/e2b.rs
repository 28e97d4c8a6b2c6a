//! `berm e2b`: the variables that point E2B's SDKs at berm.

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use berm_types::e2b::api_key_of;
use url::{Position, Url};

use super::ClientOptions;

/// An SDK sends its requests to E2B's own hosts unless all of these are set.
fn variables(url: &Url, token: &str) -> [(&'static str, String); 5] {
    let address = url.as_str().trim_end_matches('/');
    [
        ("E2B_API_URL", address.into()),
        ("E2B_SANDBOX_URL", address.into()),
        ("E2B_VOLUME_API_URL", address.into()),
        // The host names of ports take their domain from the API's responses, and not from this variable.
        ("E2B_DOMAIN", url[Position::BeforeHost..Position::AfterPort].into()),
        ("E2B_API_KEY", api_key_of(token)),
    ]
}

/// One line for a shell for each variable.
pub fn exports(url: &Url, token: &str) -> Result<Vec<String>> {
    let export = |(name, value): (&str, String)| Ok(format!("export {name}={}", shlex::try_quote(&value)?));
    variables(url, token).into_iter().map(export).collect()
}

pub(super) fn print(options: ClientOptions) -> Result<ExitCode> {
    let (url, token) = options.api.connection.url_and_token(&options.data_dir)?;
    let text = if options.api.json {
        serde_json::to_string_pretty(&BTreeMap::from(variables(&url, &token)))?
    } else {
        exports(&url, &token)?.join("\n")
    };
    writeln!(stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}
