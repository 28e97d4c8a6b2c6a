//! The images that `berm image build NAME` can build without a folder.

use std::collections::BTreeMap;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use url::Url;

use super::build_context::BuildInputs;

const INTERPRETER_DOCKERFILE: &str = include_str!("../../../ops/images/code-interpreter/Dockerfile");
const INTERPRETER_FILES: [(&str, &[u8]); 4] = [
    ("contexts.py", include_bytes!("../../../ops/images/code-interpreter/contexts.py")),
    ("kernel_setup.py", include_bytes!("../../../ops/images/code-interpreter/kernel_setup.py")),
    ("results.py", include_bytes!("../../../ops/images/code-interpreter/results.py")),
    ("server.py", include_bytes!("../../../ops/images/code-interpreter/server.py")),
];

const NPM_REGISTRY: &str = "NPM_CONFIG_REGISTRY";

pub fn inputs(name: &str) -> Result<BuildInputs> {
    match name {
        "code-interpreter-v1" => BuildInputs::of_files(INTERPRETER_DOCKERFILE, &INTERPRETER_FILES),
        "claude-code" => agent_inputs(include_str!("../../../ops/images/agents/claude-code.Dockerfile")),
        "codex" => agent_inputs(include_str!("../../../ops/images/agents/codex.Dockerfile")),
        "opencode" => agent_inputs(include_str!("../../../ops/images/agents/opencode.Dockerfile")),
        _ => bail!("name the folder to build from, as in `berm image build {name} .`"),
    }
}

/// The build's npm uses the registry and the extra certificates that the user's shell gives to npm.
fn agent_inputs(dockerfile: &str) -> Result<BuildInputs> {
    let certificates = match env::var("NODE_EXTRA_CA_CERTS") {
        Ok(path) if !path.is_empty() => {
            fs::read(&path).with_context(|| format!("cannot read {path}, which NODE_EXTRA_CA_CERTS names"))?
        }
        _ => Vec::new(),
    };
    let spellings = [NPM_REGISTRY.into(), NPM_REGISTRY.to_lowercase()];
    let registry = spellings.iter().find_map(|name| env::var(name).ok().filter(|url| !url.is_empty()));
    ensure!(
        !registry.as_ref().is_some_and(|url| Url::parse(url).is_ok_and(|url| url.authority().contains('@'))),
        "{NPM_REGISTRY} has a login, which a build would store unencrypted; name a mirror that needs none, or unset it"
    );
    let arguments = BTreeMap::from_iter(registry.map(|url| (NPM_REGISTRY.into(), url)));
    Ok(BuildInputs {
        arguments,
        ..BuildInputs::of_files(dockerfile, &[("certificates.pem", &certificates)])?
    })
}
