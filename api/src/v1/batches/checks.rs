//! The limits of a batch's fields.

use berm_protocol::globs::Globs;
use berm_types::batches::{
    BatchOptions, MAX_TASKS_PER_REQUEST, NewBatch, NewTask, NewTasks, Recipe, TaskSelection,
};
use berm_types::failure::Failure;
use berm_types::id::EnvironmentId;

use crate::http::check::{self, Check, Checked};

const MAX_GLOBS: usize = 100;

impl Check for NewBatch {
    fn check(&self) -> Checked {
        self.name.as_deref().map_or(Ok(()), check::name)?;
        self.snapshot_id.iter().try_for_each(|id| check::length("snapshotId", id, 1..=200))?;
        self.recipe.iter().try_for_each(check_recipe)?;
        self.options.iter().try_for_each(Check::check)?;
        self.tasks.as_deref().map_or(Ok(()), check_tasks)
    }
}

pub fn check_recipe(recipe: &Recipe) -> Checked {
    recipe.command.iter().try_for_each(|command| check::length("command", command, 1..=32_000))?;
    recipe.check.iter().try_for_each(|script| check::length("check", script, 1..=32_000))?;
    recipe.cwd.iter().try_for_each(|cwd| check::length("cwd", cwd, 1..=1024))?;
    check::variables("env", &recipe.env)?;
    for (field, globs) in [("collect", &recipe.collect), ("exclude", &recipe.exclude)] {
        check::require(globs.len() <= MAX_GLOBS, field, format!("must have at most {MAX_GLOBS} globs"))?;
        globs.iter().try_for_each(|glob| check::length(field, glob, 1..=1024))?;
        Globs::from_top(globs).map_err(|error| Failure::invalid(format!("In `{field}`, {error}.")))?;
    }
    Ok(())
}

impl Check for BatchOptions {
    fn check(&self) -> Checked {
        check::within("parallel", self.parallel, 1..=256)?;
        check::within("timeoutSeconds", self.timeout_seconds, 1..=86_400)?;
        self.secret_env.iter().try_for_each(|env| check::variables("secretEnv", env))
    }
}

impl Check for NewTasks {
    fn check(&self) -> Checked {
        check::require(!self.tasks.is_empty(), "tasks", "must not be empty")?;
        check_tasks(&self.tasks)
    }
}

impl Check for TaskSelection {
    fn check(&self) -> Checked {
        check_count(self.tasks.as_ref().map_or(0, Vec::len))
    }
}

fn check_count(tasks: usize) -> Checked {
    let rule =
        format!("must have at most {MAX_TASKS_PER_REQUEST} entries. Send the others in further requests");
    check::require(tasks <= MAX_TASKS_PER_REQUEST, "tasks", rule)
}

fn check_tasks(tasks: &[NewTask]) -> Checked {
    check_count(tasks.len())?;
    for (index, task) in tasks.iter().enumerate() {
        let has_valid_base = task.base.as_ref().is_none_or(|base| base.parse::<EnvironmentId>().is_ok());
        let checked =
            check_task(task).and(check::require(has_valid_base, "base", "must be an Environment's id"));
        checked.map_err(|cause| Failure::invalid(format!("`tasks[{index}]`: {cause}")))?;
    }
    Ok(())
}

/// Checks every field but `base`.
pub fn check_task(task: &NewTask) -> Checked {
    check::require(task.command.is_none() || task.prompt.is_none(), "command", "excludes `prompt`")?;
    task.id.iter().try_for_each(|id| check::line("id", id, 200))?;
    check::within("number", task.number, 1..=10_000_000)?;
    task.command.iter().try_for_each(|command| check::length("command", command, 1..=32_000))?;
    task.prompt.iter().try_for_each(|prompt| check::length("prompt", prompt, 1..=1_000_000))?;
    task.env.iter().try_for_each(|env| check::variables("env", env))?;
    check::within("timeoutSeconds", task.timeout_seconds, 1..=86_400)
}
