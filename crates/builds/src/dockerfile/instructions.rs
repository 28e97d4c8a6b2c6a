//! What each instruction of a Dockerfile does. Variables are expanded only here, because their values can come
//! from the base image.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use berm_protocol::builds::{Command, Destination, SCRIPT_FILE};
use berm_types::environments::Variables;

use crate::effects::{Addition, Effect, ImageState, Root, Source, destination_path, parse_mode};
use crate::expansion::{Expander, split_words};
use crate::recipe;

const DEFAULT_SHELL: [&str; 2] = ["/bin/sh", "-c"];
const PORT_LIMIT: usize = 16_384;
/// `RUN` gets these arguments without an `ARG`. They also count in lower case.
const PROXY_ARGUMENTS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

/// What all instructions of one Dockerfile share.
pub struct Globals {
    pub escape: char,
    /// The values of `--build-arg`.
    pub build_args: Variables,
    /// The `ARG`s before the first `FROM`, and the predefined ones.
    pub arguments: Variables,
}

pub struct BoundInstruction {
    pub instruction: Instruction,
    pub globals: Arc<Globals>,
}

pub enum Instruction {
    Arg(String),
    Env(String),
    Run(CommandLine),
    Copy(Copy),
    User(String),
    Workdir(String),
    Shell(Vec<String>),
    Entrypoint(CommandLine),
    Cmd(CommandLine),
    Expose(Vec<String>),
    Volume(Vec<String>),
    /// An instruction that changes neither the files nor how berm runs them.
    Ignored,
}

#[derive(Clone)]
pub enum CommandLine {
    Exec(Vec<String>),
    Shell(String),
    /// A here-document that begins with `#!`.
    Script(String),
}

/// A `COPY` or an `ADD`.
pub struct Copy {
    pub is_add: bool,
    pub from: Option<Root>,
    pub sources: Vec<CopySource>,
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<String>,
    pub checksum: Option<String>,
}

pub enum CopySource {
    Path(String),
    Heredoc { name: String, content: String, is_expanded: bool },
}

pub fn is_proxy_argument(name: &str) -> bool {
    PROXY_ARGUMENTS.iter().any(|proxy| name == *proxy || name == proxy.to_lowercase())
}

impl Globals {
    /// Applies an `ARG` to `arguments`. `variables` are those that its default values can use.
    pub fn declare(&self, text: &str, variables: &Variables, arguments: &mut Variables) -> Result<()> {
        let expander = Expander { variables, escape: self.escape };
        for word in split_words(text, self.escape) {
            let (name, default) =
                word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
            ensure!(!name.is_empty(), "an argument needs a name");
            let value = match (self.build_args.get(name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(expander.word(default)?),
                (None, None) => self.arguments.get(name).cloned(),
            };
            arguments.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(())
    }
}

impl recipe::Instruction for BoundInstruction {
    fn apply(&self, image: &mut ImageState) -> Result<Vec<Effect>> {
        let variables = image.visible_variables();
        let expander = Expander { variables: &variables, escape: self.globals.escape };
        match &self.instruction {
            Instruction::Run(line) => return Ok(vec![Effect::Run(self.command(line, image))]),
            Instruction::Copy(copy) => return Ok(vec![copy.effect(&expander, image)?]),
            Instruction::Workdir(path) => return Ok(vec![image.change_workdir(&expander.word(path)?)]),
            // Docker creates the folder when a container starts, and berm has no volumes to put there.
            Instruction::Volume(paths) => {
                let make_folder = |path: &String| {
                    Ok(Effect::MakeFolder {
                        path: destination_path("/", &expander.word(path)?),
                        owner: "root".into(),
                    })
                };
                return paths.iter().map(make_folder).collect();
            }
            Instruction::Arg(text) => self.globals.declare(text, &variables, &mut image.arguments)?,
            Instruction::Env(text) => image.variables.extend(assignments(text, &expander)?),
            Instruction::User(user) => {
                image.config.user = Some(expander.word(user)?).filter(|user| !user.is_empty())
            }
            Instruction::Shell(shell) => image.config.shell = shell.clone(),
            Instruction::Cmd(line) => {
                image.config.cmd = line.argv(image);
                image.config.ready_command = None;
                image.has_own_cmd = true;
            }
            Instruction::Entrypoint(line) => {
                image.config.entrypoint =
                    Some(line.argv(image)).filter(|argv| *argv != [""]).unwrap_or_default();
                image.config.ready_command = None;
                if !image.has_own_cmd {
                    image.config.cmd.clear();
                }
            }
            Instruction::Expose(words) => {
                let mut ports = BTreeSet::from_iter(image.config.exposed_ports.iter().copied());
                for word in words {
                    for text in expander.word(word)?.split_whitespace() {
                        ports.extend(tcp_ports(text)?);
                        ensure!(
                            ports.len() <= PORT_LIMIT,
                            "an image can expose at most {PORT_LIMIT} TCP ports"
                        );
                    }
                }
                image.config.exposed_ports = ports.into_iter().collect();
            }
            Instruction::Ignored => {}
        }
        Ok(Vec::new())
    }
}

impl BoundInstruction {
    fn command(&self, line: &CommandLine, image: &ImageState) -> Command {
        let mut command = image.command(line.argv(image));
        for (name, value) in self.globals.build_args.iter().filter(|(name, _)| is_proxy_argument(name)) {
            command.env.entry(name.clone()).or_insert(value.clone());
        }
        if let CommandLine::Script(script) = line {
            command.script = Some(script.clone());
        }
        command
    }
}

impl CommandLine {
    fn argv(&self, image: &ImageState) -> Vec<String> {
        match self {
            Self::Exec(argv) => argv.clone(),
            Self::Shell(script) if image.config.shell.is_empty() => {
                DEFAULT_SHELL.into_iter().chain([script.as_str()]).map(String::from).collect()
            }
            Self::Shell(script) => image.config.shell.iter().chain([script]).cloned().collect(),
            // As in Linux, all that follows the interpreter is one argument.
            Self::Script(script) => {
                let interpreter = script.lines().next().unwrap_or_default().trim_start_matches("#!").trim();
                let words = interpreter.splitn(2, [' ', '\t']).map(str::trim);
                words.chain([SCRIPT_FILE]).map(String::from).collect()
            }
        }
    }
}

/// Reads a word of `EXPOSE`, such as `80`, `8000-8010/tcp` or `53/udp`. Only TCP can reach a sandbox.
fn tcp_ports(text: &str) -> Result<Vec<u16>> {
    let (range, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let number = |digits: &str| digits.parse::<u16>().ok().with_context(|| format!("`{text}` is not a port"));
    let ports = number(first)?..=number(last)?;
    Ok(if protocol.eq_ignore_ascii_case("tcp") { ports.collect() } else { Vec::new() })
}

/// Reads `ENV a=1 b=2`, or the older form `ENV a the value`.
fn assignments(text: &str, expander: &Expander) -> Result<Variables> {
    let words = split_words(text, expander.escape);
    let pairs = if words.first().is_some_and(|first| first.contains('=')) {
        let pairs =
            words.iter().map(|word| word.split_once('=').with_context(|| format!("`{word}` has no `=`")));
        pairs.collect::<Result<_>>()?
    } else {
        vec![text.split_once([' ', '\t']).context("it needs a name and a value")?]
    };
    let expand = |(name, value): (&str, &str)| {
        let name = expander.word(name)?;
        ensure!(!name.is_empty() && !name.contains('='), "`{name}` is no name for a variable");
        Ok((name, expander.word(value.trim_start())?))
    };
    pairs.into_iter().map(expand).collect()
}

impl Copy {
    fn effect(&self, expander: &Expander, image: &ImageState) -> Result<Effect> {
        let expand_flag =
            |value: &Option<String>| value.as_deref().map(|value| expander.word(value)).transpose();
        let destination = Destination {
            path: destination_path(image.workdir(), &expander.word(&self.destination)?),
            user: image.user().into(),
            owner: expand_flag(&self.owner)?.filter(|owner| !owner.is_empty()),
            mode: expand_flag(&self.mode)?.as_deref().map(parse_mode).transpose()?,
            keeps_existing_folders: false,
        };
        let checksum = expand_flag(&self.checksum)?;
        let sources = self.sources.iter().map(|source| self.source(source, expander, checksum.as_deref()));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let Some(root) = self.from.clone() else {
            return Ok(Effect::Add(Addition { files_hash: None, sources, destination }));
        };
        let pattern = |source| match source {
            Source::Pattern(pattern) => Ok(pattern),
            _ => anyhow::bail!("`--from` takes no here-document"),
        };
        Ok(Effect::CopyFrom {
            root,
            sources: sources.into_iter().map(pattern).collect::<Result<_>>()?,
            destination,
        })
    }

    fn source(&self, source: &CopySource, expander: &Expander, checksum: Option<&str>) -> Result<Source> {
        let path = match source {
            CopySource::Path(path) => expander.word(path)?,
            CopySource::Heredoc { name, content, is_expanded } => {
                let content = if *is_expanded { expander.document(content)? } else { content.clone() };
                return Ok(Source::Inline { name: name.clone(), content });
            }
        };
        let is_url = path.starts_with("http://") || path.starts_with("https://");
        let is_repository = (is_url && path.split('#').next().is_some_and(|url| url.ends_with(".git")))
            || (self.is_add && ["git@", "git://", "ssh://"].iter().any(|start| path.starts_with(start)));
        ensure!(!is_repository, "berm does not add Git repositories; use `RUN git clone`");
        ensure!(self.is_add || !is_url, "only `ADD` takes a URL");
        ensure!(is_url || checksum.is_none(), "`--checksum` is only for a URL");
        let sha256 = checksum.map(|checksum| {
            checksum.strip_prefix("sha256:").context("`--checksum` must begin with `sha256:`")
        });
        Ok(match (is_url, self.is_add) {
            (true, _) => Source::Url { url: path, sha256: sha256.transpose()?.map(str::to_lowercase) },
            (false, true) => Source::PatternOrArchive(path),
            (false, false) => Source::Pattern(path),
        })
    }
}
