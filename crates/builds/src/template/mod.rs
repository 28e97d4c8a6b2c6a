//! Reads an E2B template into a recipe.
//!
//! A template differs from a Dockerfile in its defaults. Steps run as `user`, in a login shell, and in that
//! user's home folder unless there is a working folder. Copied files belong to the current user.

mod instructions;

use anyhow::{Result, bail, ensure};
use berm_types::failure::Failure;
use serde::{Deserialize, Serialize};

use self::instructions::Instruction;
use crate::effects::{Root, parse_mode};
use crate::recipe::{Origin, Position, Recipe, Stage, Step, check_step_count};

/// Adds the user that its first argument names, or else `user`. Does nothing twice.
pub const ADD_USER_SCRIPT: &str = include_str!("add_user.sh");

/// Stored in a build's job, so a new field needs a default.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Template {
    /// The name of one of berm's images, or else a reference to a registry.
    pub base: String,
    /// Whether the user, the working folder and the start command of the base are kept.
    pub inherits_config: bool,
    pub steps: Vec<TemplateStep>,
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
    pub skips_cache: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TemplateStep {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    pub force: Option<bool>,
    /// Only the SDK acts on this.
    pub force_upload: Option<bool>,
}

pub fn parse(template: &Template) -> Result<Recipe, Failure> {
    check_step_count(template.steps.len())
        .map_err(|error| Failure::invalid(format!("The template is too long: {error}.")))?;
    let step = |origin, skips_cache, instruction: Instruction| Step {
        origin,
        skips_cache,
        instruction: Box::new(instruction),
    };

    let prepare = Instruction::Prepare { inherits_config: template.inherits_config };
    let mut steps = vec![step(
        Origin::new(Position::TemplateBase, "add `user` and the usual tools"),
        template.skips_cache,
        prepare,
    )];
    for (number, given) in (1..).zip(&template.steps) {
        let origin =
            Origin::new(Position::TemplateStep(number), &format!("{} {}", given.kind, given.args.join(" ")));
        let instruction = convert(given).map_err(|error| origin.refuse(error))?;
        steps.push(step(origin, given.force.unwrap_or_default(), instruction));
    }
    let [start, ready] = [&template.start_command, &template.ready_command]
        .map(|command| command.clone().filter(|command| !command.trim().is_empty()));
    if let Some(first) = start.as_ref().or(ready.as_ref()) {
        steps.push(step(
            Origin::new(Position::TemplateStart, first),
            false,
            Instruction::Start { start, ready },
        ));
    }
    let origin = Origin::new(Position::TemplateBase, &format!("FROM {}", template.base));
    let stage = Stage { number: 0, base: Root::Image(template.base.clone()), origin, steps };
    Ok(Recipe { stages: vec![stage], warnings: Vec::new() })
}

fn convert(step: &TemplateStep) -> Result<Instruction> {
    let optional = |index: usize| step.args.get(index).filter(|arg| !arg.is_empty()).cloned();
    Ok(match (step.kind.to_uppercase().as_str(), &step.args[..]) {
        ("RUN", [script] | [script, _]) => Instruction::Run { script: script.clone(), user: optional(1) },
        ("WORKDIR", [path]) => Instruction::Workdir(path.clone()),
        ("USER", [user]) => Instruction::User(user.clone()),
        ("ENV", words) => {
            let (pairs, []) = words.as_chunks::<2>() else { bail!("it needs a value for each name") };
            let are_names = pairs.iter().all(|[name, _]| !name.is_empty() && !name.contains('='));
            ensure!(are_names, "a variable's name is empty or holds `=`");
            Instruction::Env(pairs.to_vec())
        }
        ("COPY", [source, destination, more @ ..]) if more.len() <= 2 => {
            let Some(files_hash) = step.files_hash.clone() else { bail!("it has no `filesHash`") };
            Instruction::Copy {
                files_hash,
                source: source.clone(),
                destination: destination.clone(),
                owner: optional(2),
                mode: optional(3).as_deref().map(parse_mode).transpose()?,
            }
        }
        ("RUN" | "WORKDIR" | "USER" | "COPY", _) => bail!("it has the wrong number of arguments"),
        _ => bail!("berm does not support this type of step"),
    })
}
