//! Follows a batch's tasks as they end, and writes their results into the folder.

use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::{Result, bail};
use berm_types::batches::{Batch, BatchStatus, Task};
use berm_types::failure::{Code, Failure};
use berm_types::id::{BatchId, RunId};
use berm_types::runs::Run;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use tokio::task::spawn_blocking;
use walkdir::WalkDir;

use super::folder::{Attempt, FORK_FILE, Folder, Plan, STATUS_FILE};
use super::status::{CheckResult, TaskOutcome, TaskResult};
use super::submitting::Work;
use super::{HOW_TO_RESUME, Lines};
use crate::client::api::Api;
use crate::client::batches::path_of;
use crate::client::errors::error_code;
use crate::client::printing::{note, progress_bar};
use crate::client::reply::WithJson;
use crate::client::waiting::{self, Subject};
use crate::client::{copying, unpacking};

const TASKS_AT_ONCE: usize = 8;

/// Returns the outcomes of all the file's tasks, in the order of their numbers.
pub async fn follow(
    api: &Api,
    folder: &Folder,
    plan: &mut Plan,
    lines: &Lines,
    mut work: Work,
) -> Result<Vec<TaskOutcome>> {
    if let Some(id) = plan.batch_id.clone().filter(|_| !work.awaited.is_empty()) {
        let collector = Collector { api, folder, batch: &id, lines };
        tokio::select! {
            collected = collector.collect_all(&mut work) => collected?,
            never = waiting::explain(api, Subject::AnyRun) => never,
        }
        plan.snapshot_id = api.get::<Batch>(&path_of(&id)).await?.snapshot_id.map(String::from);
    }
    plan.retries.clear();
    folder.write_plan(plan)?;
    work.done.sort_by_key(TaskOutcome::number);
    Ok(work.done)
}

struct Collector<'a> {
    api: &'a Api,
    folder: &'a Folder,
    batch: &'a BatchId,
    lines: &'a Lines,
}

impl Collector<'_> {
    async fn collect_all(&self, Work { done, awaited }: &mut Work) -> Result<()> {
        let total = self.lines.len();
        let bar = progress_bar("{spinner} {pos}/{len} tasks {wide_bar} {msg} ({elapsed})", "", total as u64);
        let mut not_passed = done.iter().filter(|outcome| !outcome.has_passed()).count();
        let mut after = 0;
        while !awaited.is_empty() {
            bar.set_position(done.len() as u64);
            let mut ended = self.next_ended(after).await?;
            after = ended.last().and_then(|task| task.finish_seq).unwrap_or(after);
            ended.retain(|task| awaited.get(&task.number).is_some_and(|attempt| task.attempt >= *attempt));
            let mut outcomes =
                stream::iter(ended).map(|task| self.collect(task)).buffer_unordered(TASKS_AT_ONCE);
            while let Some(outcome) = outcomes.try_next().await? {
                not_passed += usize::from(!outcome.has_passed());
                bar.set_message(format!("{not_passed} not passed"));
                if bar.is_hidden() {
                    note(&format!(
                        "{}/{total}: task {} {}",
                        done.len() + 1,
                        outcome.number(),
                        outcome.describe()
                    ));
                }
                awaited.remove(&outcome.number());
                done.push(outcome);
            }
        }
        Ok(())
    }

    /// Waits for tasks that have ended after the one whose `finishSeq` is `after`. Fails if none can follow.
    async fn next_ended(&self, after: i64) -> Result<Vec<Task>> {
        let path = path_of(self.batch);
        let mut halted: Option<Batch> = None;
        loop {
            let ended: Vec<Task> =
                self.api.get(&format!("{path}/tasks?finishedAfter={after}&limit=100&wait=30")).await?;
            if !ended.is_empty() {
                return Ok(ended);
            }
            // The list was read after the batch had halted, so it has missed no task.
            if let Some(batch) = halted {
                let cause = batch
                    .error
                    .map_or("Someone else has paused or changed it.".into(), |error| error.message);
                bail!("the batch has halted. {cause} {HOW_TO_RESUME}");
            }
            let batch: Batch = self.api.get(&path).await?;
            halted =
                Some(batch).filter(|batch| batch.status != BatchStatus::Running && batch.tasks.running == 0);
        }
    }

    async fn collect(&self, task: Task) -> Result<TaskOutcome> {
        let text = &self.lines[&task.number].text;
        let Some(run_id) = task.run_id.as_ref().filter(|_| task.started_at.is_some()) else {
            return Ok(TaskOutcome::not_begun(task, text));
        };
        let run: WithJson<Run> = match self.api.get(&format!("/v1/runs/{run_id}")).await {
            Err(error) if error_code(&error) == Some(Code::NotFound) => {
                let message = "Its results are gone from the server. Run it again with `berm batches retry`.";
                let error = Some(Failure::new(Code::NotFound, message));
                return Ok(TaskOutcome::not_begun(Task { error, ..task }, text));
            }
            found => found?,
        };
        let (mut files, _) = read_output_and_patch(self.api, &run).await?;
        let mut result = TaskResult::of_run(task.number, text, &run);
        if let Some(id) = &task.check_run_id {
            result.check = Some(self.read_check(id, &mut files).await?);
        }
        let archive_path = format!("{}/tasks/{}/files", path_of(self.batch), task.number);
        let archive = match task.collected_files {
            Some(1..) => Some(copying::download(self.api, &archive_path, &ProgressBar::hidden()).await?),
            _ => None,
        };
        result.describe_attempt(task)?;

        let folder = self.folder.clone();
        let writing = spawn_blocking(move || {
            if let Some(archive) = archive {
                let destination = folder.task_folder(result.number).path.join("files");
                unpacking::unpack(archive, Path::new(""), |_| destination.clone())?;
                remove_links_that_leave(&destination)?;
            }
            write_results(&folder, files, &result)?;
            anyhow::Ok(result)
        });
        Ok(TaskOutcome::Finished(Box::new(WithJson::new(writing.await??)?)))
    }

    async fn read_check(&self, id: &RunId, files: &mut Vec<ResultFile>) -> Result<CheckResult> {
        let run: Run = self.api.get(&format!("/v1/runs/{id}")).await?;
        files.push(ResultFile { name: "check-output", content: read_output(self.api, &run).await? });
        Ok(CheckResult { run_id: run.id, status: run.status, exit_code: run.exit_code })
    }
}

/// Whatever uploads the results would follow such a link to a file of this machine.
fn remove_links_that_leave(folder: &Path) -> Result<()> {
    let folder = folder.canonicalize()?;
    for entry in WalkDir::new(&folder) {
        let path = entry?.into_path();
        if path.is_symlink() && !path.canonicalize().is_ok_and(|target| target.starts_with(&folder)) {
            std::fs::remove_file(&path)?;
            note(&format!(
                "berm: {path:?} is left out, because it is a link to something that was not collected."
            ));
        }
    }
    Ok(())
}

pub struct ResultFile {
    name: &'static str,
    content: Box<dyn Read + Send>,
}

/// Also returns the cause if the Run has changes, and no patch.
pub async fn read_output_and_patch(api: &Api, run: &Run) -> Result<(Vec<ResultFile>, Option<String>)> {
    let mut files = vec![ResultFile { name: "output", content: read_output(api, run).await? }];
    let content: Box<dyn Read + Send> = match &run.diff {
        None => return Ok((files, None)),
        Some(diff) if diff.files.is_empty() && !diff.truncated => Box::new(std::io::empty()),
        Some(_) => {
            match copying::download(api, &format!("/v1/runs/{}/diff", run.id), &ProgressBar::hidden()).await {
                Err(error) if error_code(&error) == Some(Code::DiffFailed) => {
                    return Ok((files, Some(error.to_string())));
                }
                patch => Box::new(patch?),
            }
        }
    };
    files.push(ResultFile { name: "patch", content });
    Ok((files, None))
}

async fn read_output(api: &Api, run: &Run) -> Result<Box<dyn Read + Send>> {
    let has_exact_bytes = !run.truncated && !run.output.contains(char::REPLACEMENT_CHARACTER);
    if has_exact_bytes {
        return Ok(Box::new(Cursor::new(run.output.clone())));
    }
    Ok(Box::new(
        copying::download(api, &format!("/v1/runs/{}/output", run.id), &ProgressBar::hidden()).await?,
    ))
}

/// `folder` is the batch's.
pub fn write_results(folder: &Folder, files: Vec<ResultFile>, result: &TaskResult) -> Result<()> {
    let task_folder = folder.task_folder(result.number);
    for ResultFile { name, mut content } in files {
        task_folder.write_file(name, &mut content)?;
    }
    task_folder.write_json(FORK_FILE, &result.environment_id)?;
    task_folder.write_last(STATUS_FILE, result)?;
    if let Some(loss) = result.error.as_ref().filter(|_| result.has_lost_results()) {
        note(&format!("berm: task {}: {}", result.number, loss.message));
    }
    result.attempt.map_or(Ok(()), |number| folder.note_collected(Attempt { task: result.number, number }))
}
