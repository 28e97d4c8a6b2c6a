//! An App's commits, made by the guest's own Git.

use std::time::Duration;

use anyhow::{Result, bail};
use berm_core::commits::Head;
use berm_core::failure::{Code, Failure};
use berm_guest::protocol::{Exec, Exit};

use super::exec::as_failure;
use super::guest::Guest;
use crate::agent::OUTPUT_WANTED;

const COMMIT_LIMIT: Duration = Duration::from_secs(110);
const SUBJECT_CHARS: usize = 240;

/// Commits all changes, and returns HEAD, which is the current commit if there were none.
pub async fn commit(guest: &Guest, message: &str) -> Result<Head> {
    let exec = Exec {
        script: include_str!("commit.sh").into(),
        env: Vec::new(),
        cwd: String::new(),
        stdin: message.into(),
        timeout: COMMIT_LIMIT,
        output_limit: OUTPUT_WANTED,
        use_reserve: true,
    };
    let _busy = guest.busy();
    let (exit, output) =
        as_failure(Code::CommitFailed, guest.agent.exec(exec, std::future::pending()).await)??;
    let output = output.text();
    match (exit, output.lines().last().and_then(parse_head)) {
        (Exit::Code(0, _), Some(head)) => Ok(head),
        (Exit::TimedOut, _) => {
            bail!(Failure::new(Code::CommitFailed, format!("Git took over {} s.", COMMIT_LIMIT.as_secs())))
        }
        _ => bail!(Failure::new(Code::CommitFailed, format!("Git could not commit: {}", output.trim()))),
    }
}

fn parse_head(line: &str) -> Option<Head> {
    let (sha, subject) = line.split_once(' ')?;
    let subject = subject.trim_end().chars().filter(|c| *c != '\0').take(SUBJECT_CHARS).collect();
    let is_sha = matches!(sha.len(), 40 | 64) && sha.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_sha.then(|| Head { sha: sha.into(), subject })
}
