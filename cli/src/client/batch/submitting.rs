//! Brings the batch on the server into line with the task file and the folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow, ensure};
use berm_types::batches::{
    Batch, BatchOptions, BatchStatus, MAX_TASKS_PER_REQUEST, NewBatch, NewTask, NewTasks, Recipe, Task,
    TaskSelection, TaskStatus,
};
use berm_types::failure::Code;
use berm_types::id::BatchId;
use reqwest::Method;

use super::Lines;
use super::folder::{Attempt, Folder, Plan, STATUS_FILE};
use super::status::{TaskOutcome, TaskResult};
use super::tasks::MAX_REQUEST_BYTES;
use crate::client::api::Api;
use crate::client::batches::{path_of, set_paused};
use crate::client::errors::{NoResponse, error_code};
use crate::client::printing::{note, spinner};
use crate::client::reply::{Untyped, WithJson};
use crate::client::sandboxes::ENVIRONMENT;

pub struct Submitter<'a> {
    pub api: &'a Api,
    pub folder: &'a Folder,
    pub recipe: Recipe,
    pub options: BatchOptions,
    pub restart: Restart,
}

/// Which of the tasks that have ended, or that the server does not have, this start runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Restart {
    Nothing,
    /// Those that are new, that never began, or whose folders the user has removed.
    Missing,
    AlsoFailed,
}

/// The tasks of the file.
#[derive(Default)]
pub struct Work {
    pub done: Vec<TaskOutcome>,
    /// For each other task, the first attempt whose results are wanted.
    pub awaited: BTreeMap<i32, i32>,
}

/// The numbers of the tasks to change on the server.
#[derive(Default)]
struct Changes {
    add: Vec<i32>,
    retry: Vec<i32>,
    /// Their lines have been removed.
    cancel: Vec<i32>,
}

impl Submitter<'_> {
    /// Also writes the plan, before anything depends on its numbers.
    pub async fn submit(&self, plan: &mut Plan, lines: &Lines) -> Result<Work> {
        let spinner = spinner("Submitting");
        let on_server = self.read_server(plan).await?;
        let is_deleted = on_server.is_none();
        let on_server = on_server.unwrap_or_default();
        let (work, changes) = self.compare(plan, lines, &on_server)?;
        let out = self.folder.path.display();
        ensure!(
            !is_deleted || work.awaited.is_empty(),
            "the batch of {out} was deleted; choose another --out"
        );
        let new_tasks = self.with_resolved_bases(lines, &changes.add).await?;
        if self.restart == Restart::AlsoFailed {
            plan.retries.extend(&work.awaited);
        }
        self.folder.write_plan(plan)?;
        if !is_deleted {
            spinner.suspend(|| describe_resumption(plan, &work));
        }
        if is_deleted
            || self.restart == Restart::Nothing
            || (work.awaited.is_empty() && changes.cancel.is_empty())
        {
            return Ok(work);
        }

        let id = create_once(self.api, self.folder, plan, self.recipe.clone()).await?;
        let was_running = self.api.get::<Batch>(&path_of(&id)).await?.status == BatchStatus::Running;
        // No task may start before the batch has this start's options.
        if !(changes.add.is_empty() && changes.retry.is_empty()) {
            set_paused(self.api, &id, true).await?;
        }
        self.post_numbers(&id, "cancel", &changes.cancel).await?;
        if let Err(error) = self.add(&id, plan, lines, new_tasks).await {
            if was_running && !error.is::<NoResponse>() {
                set_paused(self.api, &id, false).await?;
            }
            return Err(error);
        }
        self.post_numbers(&id, "retry", &changes.retry).await?;
        self.api.mutate::<Untyped>(Method::PATCH, &path_of(&id), &self.options).await?;
        work.awaited.keys().try_for_each(|number| self.folder.task_folder(*number).remove())?;
        Ok(work)
    }

    /// Returns the batch's tasks by number, or `None` if the batch has been deleted.
    async fn read_server(&self, plan: &mut Plan) -> Result<Option<HashMap<i32, Task>>> {
        let Some(id) = &plan.batch_id else { return Ok(Some(HashMap::new())) };
        let batch: Batch = match self.api.get(&path_of(id)).await {
            Err(error) if error_code(&error) == Some(Code::NotFound) => return Ok(None),
            found => found?,
        };
        let tasks: Vec<Task> = self.api.list(&format!("{}/tasks", path_of(id)), usize::MAX).await?;
        plan.snapshot_id = batch.snapshot_id.map(String::from);
        Ok(Some(tasks.into_iter().map(|task| (task.number, task)).collect()))
    }

    /// | The folder has | The server's task | So the task is |
    /// |---|---|---|
    /// | Its latest result | | Done, unless it is to be retried |
    /// | No result | Does not exist | Added |
    /// | No result | Is queued or running | Awaited |
    /// | No result | Has ended | Retried if [`Self::must_run_again`], and else collected |
    fn compare(&self, plan: &Plan, lines: &Lines, on_server: &HashMap<i32, Task>) -> Result<(Work, Changes)> {
        let collected = self.folder.read_collected()?;
        let mut work = Work::default();
        let mut changes = Changes::default();
        for &number in lines.keys() {
            let task = on_server.get(&number);
            let attempt = Attempt { task: number, number: task.map_or(0, |task| task.attempt) };
            let is_retried_already = plan.retries.get(&number).is_some_and(|asked| attempt.number >= *asked);
            let retries_failure = self.restart == Restart::AlsoFailed && !is_retried_already;
            let stored: Option<WithJson<TaskResult>> =
                self.folder.task_folder(number).read_json(STATUS_FILE)?;
            let current = stored.filter(|stored| stored.attempt.unwrap_or(0) >= attempt.number);
            if let Some(stored) = current.filter(|stored| stored.has_passed() || !retries_failure) {
                if task.is_some() && !collected.contains(&attempt) {
                    self.folder.note_collected(attempt)?;
                }
                work.done.push(TaskOutcome::Finished(stored.into()));
                continue;
            }
            let needs_next_attempt = match task {
                None if self.restart == Restart::Nothing => continue,
                None => {
                    changes.add.push(number);
                    true
                }
                Some(task) if self.must_run_again(task, collected.contains(&attempt), retries_failure) => {
                    changes.retry.push(number);
                    true
                }
                Some(_) => false,
            };
            work.awaited.insert(number, attempt.number + i32::from(needs_next_attempt));
        }
        let is_unwanted =
            |task: &&Task| task.status == TaskStatus::Queued && !lines.contains_key(&task.number);
        changes.cancel = on_server.values().filter(is_unwanted).map(|task| task.number).collect();
        Ok((work, changes))
    }

    /// For a task whose results are not in the folder, or are to be replaced.
    fn must_run_again(&self, task: &Task, was_collected: bool, retries_failure: bool) -> bool {
        let has_never_begun = task.started_at.is_none();
        let is_retried = retries_failure && task.status != TaskStatus::Passed;
        self.restart != Restart::Nothing
            && task.finished_at.is_some()
            && (was_collected || has_never_begun || is_retried)
    }

    async fn with_resolved_bases(&self, lines: &Lines, numbers: &[i32]) -> Result<Vec<NewTask>> {
        let mut ids = HashMap::new();
        let mut tasks = Vec::new();
        for number in numbers {
            let line = &lines[number];
            if let Some(name) = line.task.base.as_ref().filter(|name| !ids.contains_key(name)) {
                let id = ENVIRONMENT.resolve_id(self.api, name).await;
                ids.insert(name, id.with_context(|| format!("line {}", line.position))?);
            }
            let base = line.task.base.as_ref().map(|name| ids[name].clone());
            tasks.push(NewTask { number: Some(*number), base, ..line.task.clone() });
        }
        Ok(tasks)
    }

    async fn post_numbers(&self, id: &BatchId, action: &str, numbers: &[i32]) -> Result<()> {
        for chunk in numbers.chunks(MAX_TASKS_PER_REQUEST) {
            let selection = TaskSelection { tasks: Some(chunk.into()) };
            self.api.post::<Untyped>(&format!("{}/{action}", path_of(id)), &selection).await?;
        }
        Ok(())
    }

    /// If the server refuses a task, the plan forgets the tasks that were not added, so that their ids are free.
    async fn add(&self, id: &BatchId, plan: &mut Plan, lines: &Lines, tasks: Vec<NewTask>) -> Result<()> {
        let mut not_added: BTreeSet<i32> = tasks.iter().filter_map(|task| task.number).collect();
        for tasks in split_into_requests(tasks)? {
            let request = NewTasks { tasks };
            if let Err(error) = self.api.post::<Untyped>(&format!("{}/tasks", path_of(id)), &request).await {
                let is_refused = matches!(error_code(&error), Some(Code::InvalidRequest | Code::NotFound));
                while is_refused && not_added.contains(&i32::try_from(plan.tasks.len())?) {
                    plan.tasks.pop();
                }
                self.folder.write_plan(plan)?;
                return Err(with_line_number(error, &request.tasks, lines));
            }
            for number in request.tasks.iter().filter_map(|task| task.number) {
                not_added.remove(&number);
            }
        }
        Ok(())
    }
}

/// The request has only what the plan fixes, so that a later call repeats it exactly.
pub async fn create_once(api: &Api, folder: &Folder, plan: &mut Plan, recipe: Recipe) -> Result<BatchId> {
    if let Some(id) = &plan.batch_id {
        return Ok(id.clone());
    }
    let request = NewBatch {
        name: None,
        base: plan.environment_id.parse()?,
        snapshot_id: plan.snapshot_id.clone(),
        recipe: Some(recipe),
        options: None,
        tasks: None,
    };
    let key = format!("batch.{}", plan.id);
    let creating = api.fetch(|| api.request_with_key(Method::POST, "/v1/batches", &key).json(&request));
    let batch: Batch = creating.await.context("the base cannot be forked")?;
    plan.batch_id = Some(batch.id.clone());
    folder.write_plan(plan)?;
    Ok(batch.id)
}

fn describe_resumption(plan: &Plan, work: &Work) {
    let is_resumed = plan.batch_id.is_some() || !work.done.is_empty();
    if let Some(checkpoint) = plan.snapshot_id.as_ref().filter(|_| is_resumed) {
        note(&format!(
            "This folder's batch forks the checkpoint {checkpoint} of {}, and sees no later change.",
            plan.base
        ));
    }
    if !work.done.is_empty() {
        note(&format!(
            "Skipping the tasks that are already done ({} in all). To run one again, remove its folder.",
            work.done.len()
        ));
    }
}

fn split_into_requests(tasks: Vec<NewTask>) -> Result<Vec<Vec<NewTask>>> {
    let mut requests: Vec<Vec<NewTask>> = Vec::new();
    let mut bytes = 0;
    for task in tasks {
        let task_bytes = serde_json::to_vec(&task)?.len();
        bytes += task_bytes;
        match requests.last_mut() {
            Some(last) if last.len() < MAX_TASKS_PER_REQUEST && bytes <= MAX_REQUEST_BYTES => last.push(task),
            _ => {
                requests.push(vec![task]);
                bytes = task_bytes;
            }
        }
    }
    Ok(requests)
}

/// The API names a task by its index in the request.
fn with_line_number(error: anyhow::Error, sent: &[NewTask], lines: &Lines) -> anyhow::Error {
    let message = error.to_string();
    let rewritten = message.strip_prefix("`tasks[").and_then(|rest| {
        let (index, cause) = rest.split_once("]`")?;
        let line = lines.get(&sent.get(index.parse::<usize>().ok()?)?.number?)?;
        Some(anyhow!("line {}{cause}", line.position))
    });
    rewritten.unwrap_or(error)
}
