//! Ends a task whose Runs have ended: records its result, and deletes or keeps its fork.

use anyhow::Result;
use berm_types::batches::TaskStatus;
use berm_types::failure::{Code, Failure};
use berm_types::id::EnvironmentId;
use berm_types::runs::ExecStatus;
use sqlx::PgConnection;

use super::catch_refusal;
use crate::batches::LockedBatch;
use crate::batches::tasks::{self, Attempt, Ending, RunningTask};
use crate::engine::sandboxes::{self, Sandbox};
use crate::environments::connections;
use crate::environments::network_rules::Rules;
use crate::environments::runs::results::{self, Summary};
use crate::workflows::deletion;

const MAX_AUTOMATIC_RETRIES: i32 = 2;

pub async fn end_task(db: &mut PgConnection, batch: &LockedBatch, task: &RunningTask) -> Result<()> {
    let Attempt { number, environment_id, run_id, check_run_id } = &task.attempt;
    let run = results::summary(db, run_id).await?;
    let check = match check_run_id {
        Some(id) => results::summary(db, id).await?,
        None => None,
    };
    let mut ending = match run {
        Some(run) => judge(&run, check.as_ref()),
        None => Ending::without_run(TaskStatus::Error, Some(Failure::not_found("Run any more"))),
    };
    let is_retried = ending.status == TaskStatus::Interrupted
        && batch.retry_interrupted
        && task.automatic_retries < MAX_AUTOMATIC_RETRIES;

    let fork = lock_if_present(db, batch, environment_id).await?;
    ending.kept = (ending.kept || batch.keep) && !is_retried && fork.is_some();
    match &fork {
        Some(fork) if ending.kept => {
            connections::set_lender(db, fork, None).await?;
            Rules::notify_worker(db, fork).await?
        }
        Some(fork) => deletion::delete_sandbox(db, fork).await?,
        None => {}
    }
    if is_retried {
        results::release(db, &[environment_id.to_string()]).await?;
        return tasks::requeue(db, &batch.id, &[*number], task.automatic_retries + 1).await;
    }
    tasks::end(db, &batch.id, &[*number], &ending).await
}

/// Locks the Environment's sandbox, unless a client has deleted the Environment.
pub async fn lock_if_present(
    db: &mut PgConnection,
    batch: &LockedBatch,
    environment: &EnvironmentId,
) -> Result<Option<Sandbox>> {
    Ok(catch_refusal(sandboxes::find_and_lock(db, &batch.scope(), environment.as_str()).await)?.ok())
}

/// In the result, `kept` says that only the fork has some of the task's results.
fn judge(run: &Summary, check: Option<&Summary>) -> Ending {
    let both = || [run].into_iter().chain(check);
    let unfinished = both().find_map(|run| Some((status_if_cut_short(run)?, run.error.clone())));
    let loss = both().find_map(|run| run.loss.as_ref()).map(|cause| Failure::new(Code::DiffFailed, cause));
    let kept = loss.is_some();
    let (status, error) = match unfinished {
        Some((status, error)) => (status, loss.or(error)),
        None if kept => (TaskStatus::Error, loss),
        None if both().all(|run| run.exit_code == Some(0)) => (TaskStatus::Passed, None),
        None => (TaskStatus::Failed, both().find_map(|run| run.error.clone())),
    };
    Ending {
        status,
        exit_code: run.exit_code,
        check_exit_code: check.and_then(|check| check.exit_code),
        changed_files: run.changed_files,
        collected_files: check.unwrap_or(run).collected_files,
        kept,
        error,
        started_at: run.started_at,
    }
}

/// `None` if the Run has reached its own end, or its time limit.
fn status_if_cut_short(run: &Summary) -> Option<TaskStatus> {
    let has_lost_state = run.error.as_ref().is_some_and(|error| error.code == Code::StateLost);
    match run.status {
        ExecStatus::Completed | ExecStatus::TimedOut => None,
        ExecStatus::Cancelled => Some(TaskStatus::Cancelled),
        ExecStatus::Interrupted => Some(TaskStatus::Interrupted),
        _ if has_lost_state => Some(TaskStatus::Interrupted),
        _ => Some(TaskStatus::Error),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn summaries() -> impl Strategy<Value = Summary> {
        use ExecStatus::*;
        let status =
            prop::sample::select(&[Completed, Completed, TimedOut, Cancelled, Interrupted, Failed][..]);
        (status, 0..2, prop::option::weighted(0.2, "lost")).prop_map(|(status, code, loss)| Summary {
            status,
            exit_code: (status == Completed).then_some(code),
            changed_files: None,
            collected_files: None,
            error: None,
            loss,
            started_at: None,
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_task_passes_only_whole_and_a_loss_always_keeps_the_fork(
            run in summaries(), check in prop::option::of(summaries()),
        ) {
            let ending = judge(&run, check.as_ref());
            let runs = || [&run].into_iter().chain(&check);
            let is_whole = runs().all(|run| run.loss.is_none());
            prop_assert_eq!(ending.kept, !is_whole);
            prop_assert_eq!(ending.status == TaskStatus::Passed, is_whole && runs().all(|run| run.exit_code == Some(0)));
        }
    }
}
