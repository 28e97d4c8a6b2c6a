//! An App's commands.

use anyhow::Result;
use berm_core::apps::secrets;
use berm_core::db::root_key::RootKey;
use berm_core::engine::executions::{Execution, OUTPUT_LIMIT, Output};
use berm_core::engine::jobs::{self, Job};
use berm_core::engine::sandboxes::Sandbox;
use berm_core::workflows::work::{Script, Work};
use berm_core::workflows::{finish, recovery};
use berm_protocol::masking::Masker;
use berm_types::events::Reason;
use berm_types::id::CommandId;
use berm_types::jobs::JobStatus;
use berm_types::runs::ExecStatus;
use sqlx::PgConnection;

use super::context::JobContext;
use super::exec;

/// Masking comes before the cut and may shorten the output, so more is collected than is kept.
const RAW_OUTPUT_LIMIT: usize = 4 * OUTPUT_LIMIT;

/// The output is masked with the Secrets as they are when the command has ended.
pub(super) async fn run(cx: &JobContext<'_>, job: &Job, id: &CommandId, script: &Script) -> Result<()> {
    let live = &cx.state.output;
    *live.command() = Some(Vec::new());
    let collect = |_, piece: &[u8]| live.command().get_or_insert_default().extend(piece);
    let ended = exec::execute(cx, job, exec::from_script(script, RAW_OUTPUT_LIMIT), None, collect).await?;

    let raw = live.command().clone().unwrap_or_default();
    let is_cut = raw.len() == RAW_OUTPUT_LIMIT;
    fenced!(cx.db, |db, sandbox| {
        let output = mask_output(db, &cx.host.key, sandbox, &raw, is_cut).await?;
        finish::end_command(db, job, id, &Execution { output, ..ended.clone() }).await?
    })?;
    live.command().take();
    Ok(())
}

/// Ends the command that was running when its guest died. `raw` is what it had printed.
pub async fn interrupt(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    raw: &[u8],
    reason: Reason,
) -> Result<()> {
    for job in jobs::unfinished(db, &sandbox.id).await? {
        if let (Work::Command { id, .. }, JobStatus::Running) = (&Work::of(&job)?, job.status) {
            let mut output = mask_output(db, key, sandbox, raw, true).await?;
            output.truncated = raw.len() > OUTPUT_LIMIT;
            let error = Some(recovery::interruption(recovery::cause_of(reason)));
            let execution = Execution { status: ExecStatus::Interrupted, exit_code: None, output, error };
            finish::end_command(db, &job, id, &execution).await?;
        }
    }
    Ok(())
}

/// Output that `is_cut` may end in the middle of a Secret. The start of that Secret is then left out.
async fn mask_output(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    raw: &[u8],
    is_cut: bool,
) -> Result<Output> {
    let secrets = secrets::values(db, key, &sandbox.owner_id).await?;
    let mut output = Output { bytes: Vec::new(), truncated: is_cut };
    let mut masker = Masker::new(&secrets);
    output.push(&if is_cut { masker.mask_truncated(raw) } else { masker.mask(raw) });
    Ok(output)
}
