//! The image that a stage is making, and what a step can do to its files.

use std::path::Path;

use anyhow::{Result, ensure};
use berm_protocol::agent::{DEFAULT_PATH, IMAGE_ENV_LIMIT};
use berm_protocol::builds::packing::{Link, clean_path};
use berm_protocol::builds::{Command, Destination};
use berm_types::environments::Variables;
use berm_types::images::ImageConfig;

/// The most bytes that Linux allows in one argument.
const ARGUMENT_LIMIT: usize = (128 << 10) - 1;
/// The most bytes in a command's arguments and script together.
const COMMAND_LIMIT: usize = 256 << 10;
const PATH_LIMIT: usize = 4096;

/// All of an image apart from its files.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ImageState {
    pub variables: Variables,
    pub config: ImageConfig,
    /// The `ARG`s that have a value. Steps see them, and the image does not keep them.
    pub(crate) arguments: Variables,
    /// Whether the current stage has set `config.cmd`.
    pub(crate) has_own_cmd: bool,
}

impl ImageState {
    /// The state at the start of a stage that builds on an image.
    pub fn new(mut variables: Variables, config: ImageConfig) -> Self {
        variables.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        Self { variables, config, ..Self::default() }
    }

    /// The state at the start of a stage that builds on this stage.
    pub fn inherited(&self) -> Self {
        Self { has_own_cmd: false, ..self.clone() }
    }

    /// The variables that a step sees. A variable of the image hides an argument of the same name.
    pub(crate) fn visible_variables(&self) -> Variables {
        self.arguments.clone().into_iter().chain(self.variables.clone()).collect()
    }

    pub(crate) fn user(&self) -> &str {
        self.config.user.as_deref().unwrap_or("root")
    }

    pub(crate) fn workdir(&self) -> &str {
        self.config.workdir.as_deref().unwrap_or("/")
    }

    /// Sets the working folder, and returns the effect that creates it.
    pub(crate) fn change_workdir(&mut self, path: &str) -> Effect {
        let path = clean_path(&Path::new(self.workdir()).join(path)).to_string_lossy().into_owned();
        self.config.workdir = Some(path.clone());
        Effect::MakeFolder { path, owner: self.user().into() }
    }

    /// A command that runs as the current user, in the current working folder.
    pub(crate) fn command(&self, argv: Vec<String>) -> Command {
        Command {
            argv,
            env: self.visible_variables(),
            cwd: self.workdir().into(),
            user: self.config.user.clone(),
            script: None,
            timeout_seconds: None,
        }
    }

    pub(crate) fn check_size(&self) -> Result<()> {
        let all_variables = self.variables.iter().chain(&self.arguments);
        let bytes: usize = all_variables.map(|(name, value)| name.len() + value.len() + 2).sum();
        ensure!(bytes <= IMAGE_ENV_LIMIT, "the variables take over {} KiB", IMAGE_ENV_LIMIT >> 10);
        let longest = self.workdir().len().max(self.user().len());
        ensure!(longest <= PATH_LIMIT, "the user or the working folder has over {PATH_LIMIT} bytes");
        check_arguments(self.config.entrypoint.iter().chain(&self.config.cmd).chain(&self.config.shell))
    }
}

/// The files that a stage starts from, or that a step copies from.
#[derive(Debug, Clone, PartialEq)]
pub enum Root {
    Empty,
    Stage(usize),
    /// The name of one of berm's images, or else a reference to a registry.
    Image(String),
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Run(Command),
    /// Runs a command to see that it works. What it writes is not kept.
    Try(Command),
    MakeFolder {
        path: String,
        owner: String,
    },
    /// Copies files that the API has or can fetch.
    Add(Addition),
    CopyFrom {
        root: Root,
        sources: Vec<String>,
        destination: Destination,
    },
}

#[derive(Debug, PartialEq)]
pub struct Addition {
    /// The uploaded files of one template step. `None` stands for the build's context.
    pub files_hash: Option<String>,
    pub sources: Vec<Source>,
    pub destination: Destination,
}

#[derive(Debug, PartialEq)]
pub enum Source {
    /// A path in the uploaded files, which is taken literally.
    Exact(String, Link),
    /// A path or a pattern in the uploaded files.
    Pattern(String),
    /// Like `Pattern`, but a tar archive is unpacked.
    PatternOrArchive(String),
    Inline {
        name: String,
        content: String,
    },
    Url {
        url: String,
        sha256: Option<String>,
    },
}

impl Effect {
    pub(crate) fn check_size(&self) -> Result<()> {
        match self {
            Self::Run(command) | Self::Try(command) => {
                check_arguments(command.argv.iter().chain(&command.script))
            }
            Self::MakeFolder { path, owner } => check_arguments([path, owner]),
            Self::Add(Addition { destination, .. }) => {
                check_arguments([&destination.path].into_iter().chain(&destination.owner))
            }
            Self::CopyFrom { sources, destination, .. } => {
                check_arguments(sources.iter().chain([&destination.path]).chain(&destination.owner))
            }
        }
    }
}

fn check_arguments<'a>(arguments: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut total = 0;
    for argument in arguments {
        total += argument.len() + 1;
        ensure!(
            argument.len() <= ARGUMENT_LIMIT,
            "it has over 128 KiB; copy a script into the image instead"
        );
    }
    ensure!(total <= COMMAND_LIMIT, "its arguments take over {} KiB", COMMAND_LIMIT >> 10);
    Ok(())
}

/// Puts a destination below `workdir`, unless it is absolute. A destination that can only be a folder then ends
/// with a slash.
pub(crate) fn destination_path(workdir: &str, given: &str) -> String {
    let path = Path::new(workdir).join(given).to_string_lossy().into_owned();
    let names_folder = matches!(given.rsplit('/').next(), Some("." | ".."));
    if names_folder { path + "/" } else { path }
}

/// Parses the value of `--chmod`.
pub(crate) fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| anyhow::anyhow!("the mode `{text}` is not an octal number such as 755"))
}
