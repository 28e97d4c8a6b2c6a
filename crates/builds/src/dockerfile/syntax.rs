//! Turns the parser's instructions into berm's, and refuses those that berm would get wrong.

use anyhow::{Context, Result, bail, ensure};
use parse_dockerfile::{Command, Flag, Instruction as Parsed, JsonOrStringArray, UnescapedString};

use super::instructions::{CommandLine, Copy, CopySource, Instruction};
use super::source::Source;
use crate::effects::{Root, parse_mode};
use crate::recipe::{Origin, Position};

pub fn origin(source: &Source, parsed: &Parsed) -> Result<Origin> {
    let keyword = match parsed {
        Parsed::Add(add) => &add.add,
        Parsed::Arg(arg) => &arg.arg,
        Parsed::Cmd(cmd) => &cmd.cmd,
        Parsed::Copy(copy) => &copy.copy,
        Parsed::Entrypoint(entrypoint) => &entrypoint.entrypoint,
        Parsed::Env(env) => &env.env,
        Parsed::Expose(expose) => &expose.expose,
        Parsed::From(from) => &from.from,
        Parsed::Healthcheck(healthcheck) => &healthcheck.healthcheck,
        Parsed::Label(label) => &label.label,
        Parsed::Maintainer(maintainer) => &maintainer.maintainer,
        Parsed::Onbuild(onbuild) => &onbuild.onbuild,
        Parsed::Run(run) => &run.run,
        Parsed::Shell(shell) => &shell.shell,
        Parsed::Stopsignal(stopsignal) => &stopsignal.stopsignal,
        Parsed::User(user) => &user.user,
        Parsed::Volume(volume) => &volume.volume,
        Parsed::Workdir(workdir) => &workdir.workdir,
        _ => bail!("the Dockerfile has an instruction that berm does not know"),
    };
    let line = source.line_at(keyword.span.start);
    let text = match source.blanked.get(&line) {
        Some(run) => format!("RUN {}", run.first_line),
        None => source.joined_line(keyword.span.start),
    };
    Ok(Origin::new(Position::Line(line), &text))
}

/// `find_root` resolves the value of `--from`.
pub fn convert(
    source: &Source,
    parsed: &Parsed,
    find_root: &dyn Fn(&str) -> Result<Root>,
) -> Result<Instruction> {
    Ok(match parsed {
        Parsed::Arg(arg) => Instruction::Arg(arg.arguments.value.to_string()),
        Parsed::Env(env) => Instruction::Env(env.arguments.value.to_string()),
        Parsed::User(user) => Instruction::User(user.arguments.value.to_string()),
        Parsed::Workdir(workdir) => Instruction::Workdir(workdir.arguments.value.to_string()),
        Parsed::Shell(shell) => Instruction::Shell(strings(&shell.arguments)),
        Parsed::Expose(expose) => Instruction::Expose(strings(&expose.arguments)),
        Parsed::Cmd(cmd) => Instruction::Cmd(command_line(source, &cmd.arguments)?),
        Parsed::Entrypoint(entrypoint) => {
            Instruction::Entrypoint(command_line(source, &entrypoint.arguments)?)
        }
        Parsed::Volume(volume) => Instruction::Volume(match &volume.arguments {
            JsonOrStringArray::Json(paths) => strings(&paths.value),
            JsonOrStringArray::String(paths) => strings(paths),
        }),
        Parsed::Run(run) => {
            for flag in &run.options {
                let is_default =
                    matches!(name_and_value(flag), ("network", "default") | ("security", "sandbox"));
                ensure!(is_default, unsupported(flag));
            }
            match source.blanked.get(&source.line_at(run.run.span.start)) {
                Some(blanked) => Instruction::Run(blanked.command.clone()),
                None => Instruction::Run(command_line(source, &run.arguments)?),
            }
        }
        Parsed::Copy(copy) => {
            let plain = plain_copy(source, &copy.src, &copy.dest);
            Instruction::Copy(with_flags(plain, &copy.options, find_root)?)
        }
        Parsed::Add(add) => {
            let plain = Copy { is_add: true, ..plain_copy(source, &add.src, &add.dest) };
            Instruction::Copy(with_flags(plain, &add.options, find_root)?)
        }
        Parsed::Label(_) | Parsed::Maintainer(_) | Parsed::Healthcheck(_) | Parsed::Stopsignal(_) => {
            Instruction::Ignored
        }
        _ => bail!("berm does not support this instruction"),
    })
}

pub fn name_and_value<'a>(flag: &'a Flag) -> (&'a str, &'a str) {
    (&flag.name.value, flag.value.as_ref().map_or("", |value| &value.value))
}

pub fn unsupported(flag: &Flag) -> String {
    match name_and_value(flag) {
        ("mount", _) => {
            "berm does not support `--mount`; drop a cache mount, and use `COPY` for other files".into()
        }
        (name @ ("network" | "security"), value) => format!("berm does not support `--{name}={value}`"),
        (name, _) => format!("berm does not support `--{name}`"),
    }
}

fn strings(parsed: &[UnescapedString]) -> Vec<String> {
    parsed.iter().map(|string| string.value.to_string()).collect()
}

fn command_line(source: &Source, command: &Command) -> Result<CommandLine> {
    match command {
        Command::Exec(argv) => Ok(CommandLine::Exec(strings(&argv.value))),
        Command::Shell(script) if script.value.is_empty() => bail!("it has no command"),
        Command::Shell(script) => Ok(CommandLine::Shell(source.joined_line(script.span.start))),
        _ => bail!("berm does not support this form of command"),
    }
}

fn plain_copy(source: &Source, sources: &[parse_dockerfile::Source], destination: &UnescapedString) -> Copy {
    let convert = |parsed: &parse_dockerfile::Source| match parsed {
        parse_dockerfile::Source::Path(path) => Some(CopySource::Path(path.value.to_string())),
        parse_dockerfile::Source::HereDoc(heredoc) => Some(CopySource::Heredoc {
            // The file is named after the delimiter, which is the line after the content.
            name: source.text[heredoc.span.end..].lines().next()?.trim().into(),
            content: heredoc.value.to_string(),
            is_expanded: heredoc.expand,
        }),
        _ => None,
    };
    Copy {
        is_add: false,
        from: None,
        sources: sources.iter().filter_map(convert).collect(),
        destination: destination.value.to_string(),
        owner: None,
        mode: None,
        checksum: None,
    }
}

fn with_flags(mut copy: Copy, flags: &[Flag], find_root: &dyn Fn(&str) -> Result<Root>) -> Result<Copy> {
    for flag in flags {
        let (name, value) = name_and_value(flag);
        let required = || {
            Some(value.to_owned())
                .filter(|value| !value.is_empty())
                .with_context(|| format!("`--{name}` needs `=` and a value"))
        };
        match (name, copy.is_add) {
            ("chown", _) => copy.owner = Some(required()?),
            ("chmod", _) => {
                copy.mode = Some(required()?);
                // A mode with a variable can be checked only when its step runs.
                if !value.contains(['$', '"', '\'']) {
                    parse_mode(value)?;
                }
            }
            ("from", false) => copy.from = Some(find_root(&required()?)?),
            ("checksum", true) => copy.checksum = Some(required()?),
            // This flag only changes how Docker caches the step.
            ("link", _) => {}
            _ => bail!(unsupported(flag)),
        }
    }
    Ok(copy)
}
