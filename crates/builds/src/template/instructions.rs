//! What each step of an E2B template does.

use anyhow::Result;
use berm_protocol::agent::DEFAULT_PATH;
use berm_protocol::builds::packing::Link;
use berm_protocol::builds::{Command, Destination};
use berm_types::images::ImageConfig;

use super::ADD_USER_SCRIPT;
use crate::effects::{Addition, Effect, ImageState, Source, destination_path};
use crate::expansion::Expander;
use crate::recipe;

const DEFAULT_USER: &str = "user";
/// How long the build waits for the start command to become ready.
const READY_SECONDS: u64 = 300;
/// A template's text is not read by a shell, so no character escapes another.
const NO_ESCAPE: char = '\0';

pub enum Instruction {
    /// Makes any image fit for E2B's SDKs.
    Prepare {
        inherits_config: bool,
    },
    Run {
        script: String,
        user: Option<String>,
    },
    Copy {
        files_hash: String,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    },
    /// Names with their values.
    Env(Vec<[String; 2]>),
    Workdir(String),
    User(String),
    Start {
        start: Option<String>,
        ready: Option<String>,
    },
}

impl recipe::Instruction for Instruction {
    fn apply(&self, image: &mut ImageState) -> Result<Vec<Effect>> {
        let variables = image.variables.clone();
        let expander = Expander { variables: &variables, escape: NO_ESCAPE };
        let effect = match self {
            Self::Prepare { inherits_config } => {
                if !inherits_config {
                    image.config = ImageConfig::default();
                }
                image.config.user.get_or_insert(DEFAULT_USER.into());
                let script = format!("{}\n{ADD_USER_SCRIPT}", include_str!("install_tools.sh"));
                Effect::Run(as_root(image, &script, DEFAULT_USER))
            }
            Self::Run { script, user } => {
                let command = image.command(login_shell(image, script)?);
                Effect::Run(Command { user: user.clone().or(command.user.clone()), ..command })
            }
            Self::Copy { files_hash, source, destination, owner, mode } => Effect::Add(Addition {
                files_hash: Some(files_hash.clone()),
                // The SDK has uploaded only the files that match.
                sources: vec![Source::Exact(folder_before_wildcard(source), Link::Keep)],
                destination: Destination {
                    path: destination_path(
                        image.config.workdir.as_deref().unwrap_or_default(),
                        &expander.document(destination)?,
                    ),
                    user: image.user().into(),
                    owner: Some(owner.as_deref().unwrap_or(image.user()).into()),
                    mode: *mode,
                    keeps_existing_folders: true,
                },
            }),
            Self::Env(pairs) => {
                for [name, value] in pairs {
                    // A value that only looks like a substitution, such as `${`, is meant as it stands.
                    image.variables.insert(name.clone(), expander.document(value).unwrap_or(value.clone()));
                }
                return Ok(Vec::new());
            }
            Self::Workdir(path) => image.change_workdir(&expander.document(path)?),
            Self::User(user) => {
                let user = expander.document(user)?;
                image.config.user = Some(user.clone());
                let is_plain_name = !user.contains(':') && user.parse::<u32>().is_err();
                if !is_plain_name || user == "root" || user == DEFAULT_USER {
                    return Ok(Vec::new());
                }
                Effect::Run(as_root(image, ADD_USER_SCRIPT, &user))
            }
            Self::Start { start, ready } => set_start_command(image, start.as_deref(), ready.as_deref())?,
        };
        Ok(vec![effect])
    }
}

/// Runs one of berm's own scripts.
fn as_root(image: &ImageState, script: &str, argument: &str) -> Command {
    let argv = ["/bin/sh", "-c", script, "berm", argument].map(String::from).into();
    Command { user: None, cwd: "/".into(), ..image.command(argv) }
}

fn login_shell(image: &ImageState, script: &str) -> Result<Vec<String>> {
    let mut preamble = String::new();
    // A login shell's profile may replace the image's `PATH`.
    if let Some(path) = image.variables.get("PATH").filter(|path| *path != DEFAULT_PATH) {
        preamble += &format!("PATH={}:$PATH; ", shlex::try_quote(path)?);
    }
    if image.config.workdir.is_none() {
        preamble += "cd; ";
    }
    Ok(vec!["/bin/bash".into(), "-l".into(), "-c".into(), preamble + script])
}

/// Stores the commands in the image, and returns the effect that tries them.
fn set_start_command(image: &mut ImageState, start: Option<&str>, ready: Option<&str>) -> Result<Effect> {
    let as_script = |argv: &[String]| shlex::try_join(argv.iter().map(String::as_str));
    if let Some(start) = start {
        image.config.entrypoint.clear();
        image.config.cmd = login_shell(image, start)?;
    }
    image.config.ready_command = match ready {
        Some(ready) => Some(as_script(&login_shell(image, ready)?)?),
        None => None,
    };
    let start = as_script(&[&image.config.entrypoint[..], &image.config.cmd].concat())?;
    let ready = image.config.ready_command.as_deref().unwrap_or("sleep 1");
    let argv =
        ["/bin/bash", "-c", include_str!("try_start.sh"), "berm", &start, ready].map(String::from).into();
    Ok(Effect::Try(Command { timeout_seconds: Some(READY_SECONDS), ..image.command(argv) }))
}

/// `src/*.py` gives `src`, and a path without a wildcard stays as it is.
fn folder_before_wildcard(source: &str) -> String {
    let names: Vec<_> = source.split('/').take_while(|name| !name.contains(['*', '?', '[', '{'])).collect();
    names.join("/")
}
