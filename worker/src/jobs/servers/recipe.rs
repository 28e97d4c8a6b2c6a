//! How an App is installed, built and served: by its `berm.toml`, else by its `package.json`.

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::Value;

/// An empty command does nothing, and so turns a default off.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub install: Option<String>,
    pub build: Option<String>,
    pub dev: Option<String>,
    pub start: Option<String>,
}

const NPM_INSTALL: &str =
    "if [ -e package-lock.json ] || [ -e npm-shrinkwrap.json ]; then npm ci; else npm install; fi";
/// Without any of these, npm has nothing to install.
const REASONS_TO_INSTALL: &str = "/dependencies /devDependencies /optionalDependencies /peerDependencies /workspaces \
    /scripts/preinstall /scripts/install /scripts/postinstall /scripts/prepare";
const COMMAND_BYTES: usize = 8192;

fn text<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a str> {
    Ok(str::from_utf8(bytes)
        .ok()
        .with_context(|| format!("{name} is not UTF-8"))?
        .trim_start_matches('\u{feff}'))
}

impl Recipe {
    /// Takes the content of each file that exists.
    pub fn of(berm_toml: Option<&[u8]>, package_json: Option<&[u8]>) -> Result<Self> {
        let toml = text("berm.toml", berm_toml.unwrap_or_default())?;
        let own: Self = toml::from_str(toml).map_err(|error| {
            let line = toml
                .bytes()
                .take(error.span().unwrap_or_default().start)
                .filter(|byte| *byte == b'\n')
                .count()
                + 1;
            anyhow!("berm.toml is not valid at line {line}: {}", error.message().trim())
        })?;
        let package: Value = serde_json::from_str(text("package.json", package_json.unwrap_or(b"{}"))?)
            .context("package.json is not valid")?;
        let script = |name: &str| package["scripts"].get(name).map(|_| format!("npm run {name}"));
        let installs = REASONS_TO_INSTALL.split(' ').any(|field| package.pointer(field).is_some());
        let choose = |own: Option<String>, default: Option<String>| {
            let command = own
                .or(default)
                .map(|command| command.replace("\r\n", "\n"))
                .filter(|command| !command.trim().is_empty());
            let fits = command
                .as_ref()
                .is_none_or(|command| command.len() <= COMMAND_BYTES && !command.contains('\0'));
            fits.then_some(command)
                .with_context(|| format!("a command in berm.toml has NUL, or is over {COMMAND_BYTES} bytes"))
        };
        Ok(Self {
            install: choose(own.install, installs.then(|| NPM_INSTALL.into()))?,
            build: choose(own.build, script("build"))?,
            dev: choose(own.dev, script("dev"))?,
            start: choose(own.start, script("start"))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn berm_toml_wins_over_the_defaults_and_a_mistake_is_named() {
        let package = br#"{"dependencies": {}, "scripts": {"dev": "a", "build": "b", "start": "c"}}"#;
        let recipe = Recipe::of(Some(b"build = ''\nstart = './run'"), Some(package)).unwrap();
        assert_eq!(
            recipe,
            Recipe {
                install: Some(NPM_INSTALL.into()),
                build: None,
                dev: Some("npm run dev".into()),
                start: Some("./run".into())
            }
        );
        assert_eq!(Recipe::of(None, Some(b"[]")).unwrap(), Recipe::default());
        let refusal = |toml: &[u8], json: &[u8]| Recipe::of(Some(toml), Some(json)).unwrap_err().to_string();
        assert!(refusal(b"\nstrat = 'x'", b"{}").contains("line 2: unknown field `strat`"));
        assert_eq!(refusal(b"\xff\xfed\0", b"{}"), "berm.toml is not UTF-8");
        assert_eq!(refusal(b"", b"{"), "package.json is not valid");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn files_saved_on_windows_give_the_same_recipe(command in "[a-z$ \n]{0,12}") {
            let files = [format!("# a\ndev = '''{command}'''\n"), "{\n\"scripts\": {\"start\": \"x\"}}\n".into()];
            let saved = files.each_ref().map(|file| format!("\u{feff}{}", file.replace('\n', "\r\n")));
            let read = |[toml, json]: &[String; 2]| Recipe::of(Some(toml.as_bytes()), Some(json.as_bytes())).unwrap();
            prop_assert_eq!(read(&saved), read(&files));
        }
    }
}
