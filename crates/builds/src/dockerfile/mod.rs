//! Reads a Dockerfile into a recipe.

mod instructions;
mod source;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use berm_types::environments::Variables;
use berm_types::failure::Failure;
use parse_dockerfile::{Dockerfile, FromInstruction, Instruction as Parsed};

use self::instructions::{BoundInstruction, Copy, Globals, Instruction, is_proxy_argument};
use self::source::Source;
use crate::effects::Root;
use crate::expansion::{Expander, split_words};
use crate::recipe::{Recipe, Stage, Step};

pub const SIZE_LIMIT: usize = 1 << 20;
const PLATFORM: &str = "linux/amd64";

/// `build_args` has the values of `--build-arg`. Only the stages that `target` needs are checked and kept.
pub fn parse(text: &str, build_args: &Variables, target: Option<&str>) -> Result<Recipe, Failure> {
    let as_failure = |error: anyhow::Error| {
        error
            .downcast()
            .unwrap_or_else(|error| Failure::invalid(format!("The Dockerfile is not valid. {error:#}.")))
    };
    read(text, build_args, target).map_err(as_failure)
}

fn read(text: &str, build_args: &Variables, target: Option<&str>) -> Result<Recipe> {
    ensure!(text.len() <= SIZE_LIMIT, "It is over {} MiB", SIZE_LIMIT >> 20);
    let source = Source::new(text)?;
    let file = parse_dockerfile::parse(&source.text).map_err(|error| {
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        anyhow::anyhow!("Line {}: {cause}", error.line().max(1))
    })?;
    if let Some(syntax) = &file.parser_directives.syntax {
        let is_dockers = syntax.value.value.trim_start_matches("docker.io/").starts_with("docker/dockerfile");
        ensure!(
            is_dockers,
            "Line {}: berm reads only Docker's own syntax",
            source.line_at(syntax.span().start)
        );
    }
    let stage_names =
        file.stages().map(|stage| stage.from.as_.as_ref().map(|(_, name)| name.value.to_lowercase()));
    let reader = Reader {
        globals: Arc::new(globals(&source, &file, build_args)?),
        stage_names: stage_names.collect(),
        source: &source,
    };
    let last = match target {
        None => reader.stage_names.len() - 1,
        Some(target) => reader
            .stage_named(target)
            .ok_or_else(|| Failure::invalid(format!("The Dockerfile has no stage `{target}`.")))?,
    };

    // A stage refers only to earlier stages, so one pass backwards finds all that are needed.
    let mut needed = BTreeSet::from([last]);
    let mut stages = Vec::new();
    let instructions_by_stage: Vec<_> = file.instructions[file.global_args().len()..]
        .chunk_by(|_, next| !matches!(next, Parsed::From(_)))
        .collect();
    for (number, instructions) in instructions_by_stage.into_iter().enumerate().rev() {
        if needed.contains(&number) {
            stages.insert(0, reader.stage(number, instructions, &mut needed)?);
        }
    }
    Ok(Recipe { stages, warnings: unused_arguments(&file, build_args, source.escape) })
}

fn globals(source: &Source, file: &Dockerfile, build_args: &Variables) -> Result<Globals> {
    let mut arguments = Variables::new();
    for prefix in ["BUILD", "TARGET"] {
        let platform = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
        arguments.extend(platform.map(|(name, value)| (format!("{prefix}{name}"), value.into())));
    }
    let mut globals = Globals { escape: source.escape, build_args: build_args.clone(), arguments };
    for parsed in &file.instructions {
        let Parsed::Arg(arg) = parsed else { break };
        let origin = syntax::origin(source, parsed)?;
        let mut arguments = globals.arguments.clone();
        globals
            .declare(&arg.arguments.value, &globals.arguments, &mut arguments)
            .map_err(|error| origin.refuse(error))?;
        ensure!(
            arguments.values().map(String::len).sum::<usize>() <= SIZE_LIMIT,
            origin.refuse("the arguments take over 1 MiB")
        );
        globals.arguments = arguments;
    }
    Ok(globals)
}

/// A misspelt `--build-arg` would otherwise go unnoticed.
fn unused_arguments(file: &Dockerfile, build_args: &Variables, escape: char) -> Vec<String> {
    let declarations = file.instructions.iter().flat_map(|parsed| match parsed {
        Parsed::Arg(arg) => split_words(&arg.arguments.value, escape),
        _ => Vec::new(),
    });
    let declared: BTreeSet<String> =
        declarations.filter_map(|word| word.split('=').next().map(String::from)).collect();
    let unused = build_args.keys().filter(|name| !declared.contains(*name) && !is_proxy_argument(name));
    unused
        .map(|name| format!("The build argument `{name}` is not used: the Dockerfile has no such ARG."))
        .collect()
}

struct Reader<'a> {
    source: &'a Source,
    globals: Arc<Globals>,
    /// In lower case, by stage number.
    stage_names: Vec<Option<String>>,
}

impl Reader<'_> {
    /// `instructions` begins with the stage's `FROM`. The stages that it refers to are added to `needed`.
    fn stage(&self, number: usize, instructions: &[Parsed], needed: &mut BTreeSet<usize>) -> Result<Stage> {
        let [first @ Parsed::From(from), rest @ ..] = instructions else { bail!("A stage has no `FROM`") };
        let origin = syntax::origin(self.source, first)?;
        let base = self.base(number, from).map_err(|error| origin.refuse(error))?;
        if let Root::Stage(earlier) = base {
            needed.insert(earlier);
        }
        let mut steps = Vec::new();
        for parsed in rest {
            let origin = syntax::origin(self.source, parsed)?;
            let instruction = syntax::convert(self.source, parsed, &|name| self.copy_root(number, name));
            let instruction = instruction.map_err(|error| origin.refuse(error))?;
            if let Instruction::Copy(Copy { from: Some(Root::Stage(earlier)), .. }) = instruction {
                needed.insert(earlier);
            }
            let instruction = Box::new(BoundInstruction { instruction, globals: self.globals.clone() });
            steps.push(Step { origin, skips_cache: false, instruction });
        }
        Ok(Stage { number, base, origin, steps })
    }

    fn expand(&self, text: &str) -> Result<String> {
        Expander { variables: &self.globals.arguments, escape: self.globals.escape }.word(text)
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        self.stage_names.iter().position(|other| other.as_ref() == Some(&name.to_lowercase()))
    }

    fn base(&self, stage: usize, from: &FromInstruction) -> Result<Root> {
        for flag in &from.options {
            let ("platform", platform) = syntax::name_and_value(flag) else {
                bail!(syntax::unsupported(flag))
            };
            let platform = self.expand(platform)?;
            let is_native = matches!(platform.as_str(), "" | "linux" | "amd64" | "linux/x86_64" | PLATFORM);
            ensure!(is_native, "berm builds only for {PLATFORM}, not for {platform}");
        }
        let name = self.expand(&from.image.value)?;
        ensure!(
            !name.is_empty(),
            "the image's name is empty; an `ARG` that it uses must come before the first `FROM`"
        );
        Ok(match self.stage_named(&name).filter(|earlier| *earlier < stage) {
            Some(earlier) => Root::Stage(earlier),
            None if name == "scratch" => Root::Empty,
            None => Root::Image(name),
        })
    }

    /// Resolves the value of `COPY --from`.
    fn copy_root(&self, stage: usize, name: &str) -> Result<Root> {
        let name = self.expand(name)?;
        match name.parse().ok().or_else(|| self.stage_named(&name)) {
            Some(earlier) if earlier < stage => Ok(Root::Stage(earlier)),
            Some(_) => bail!("`--from={name}` must name an earlier stage"),
            None => Ok(Root::Image(name)),
        }
    }
}
