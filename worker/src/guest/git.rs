//! Runs the steps of `git.sh`, with the guest's own Git and as the App's user.

use std::fs::File;
use std::io::{Seek, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berm_core::apps::commits::{CommitsToRecord, GitCommit};
use berm_protocol::agent::{Exec, Exit, Role};
use berm_protocol::masking::Masker;
use berm_types::failure::{Code, Failure};

use crate::agent::{Agent, Content};
use crate::errors::catch_failure;

const TIME_LIMIT: Duration = Duration::from_secs(110);
const OUTPUT_LIMIT: usize = 1 << 20;
/// More than an App can store.
const SPOOL_BYTES: usize = 1 << 30;
const SUBJECT_CHARS: usize = 240;

/// What Git printed, with Secrets masked.
pub struct Printed {
    pub text: String,
    pub cut: bool,
    raw: Vec<u8>,
}

pub struct Git<'a> {
    pub agent: &'a Agent,
    pub secrets: berm_core::db::root_key::SecretValues,
}

fn step(name: &str, argument: &str, output_limit: usize) -> Exec {
    Exec {
        script: include_str!("git.sh").into(),
        env: vec![("BERM_STEP".into(), name.into()), ("BERM_ARGUMENT".into(), argument.into())],
        timeout: TIME_LIMIT,
        output_limit,
        use_reserve: name.starts_with("commit") || name == "reset",
        // As `UserWithServerAccess`, Landlock would keep `unlock` from seeing which files the user's
        // processes have open.
        role: if name == "unlock" { Role::User } else { Role::UserWithServerAccess },
        ..Exec::default()
    }
}

impl Git<'_> {
    /// A step that fails is a [`Failure`] with this code.
    pub async fn run(
        &self,
        name: &str,
        argument: &str,
        input: Option<Content>,
        code: Code,
    ) -> Result<Printed> {
        let mut raw = Vec::new();
        let running = self.agent.exec(
            step(name, argument, OUTPUT_LIMIT + 1),
            input,
            std::future::pending(),
            |_, piece| raw.extend(piece),
        );
        let exit = catch_failure(code, running.await)??;
        let cut = raw.len() > OUTPUT_LIMIT;
        let mut masker = Masker::new(&self.secrets);
        let masked = if cut { masker.mask_truncated(&raw[..OUTPUT_LIMIT]) } else { masker.mask(&raw) };
        let text = String::from_utf8_lossy(&masked).into_owned();
        match exit {
            Exit::Code(0, _) => Ok(Printed { text, cut, raw }),
            Exit::TimedOut => bail!(Failure::new(code, format!("Git took over {} s.", TIME_LIMIT.as_secs()))),
            _ if text.contains("No space left on device") => {
                bail!(Failure::new(
                    Code::StorageFull,
                    "The sandbox's storage is too full for Git. Delete files to make room."
                ))
            }
            _ => bail!(Failure::new(code, format!("Git failed: {}", text.trim()))),
        }
    }

    /// For a step that prints bytes.
    pub async fn run_into_file(&self, name: &str, argument: &str, file: Result<File>) -> Result<File> {
        let (mut file, mut written) = (file?, true);
        let take = |_, piece: &[u8]| written &= file.write_all(piece).is_ok();
        let exit =
            self.agent.exec(step(name, argument, SPOOL_BYTES), None, std::future::pending(), take).await?;
        ensure!(
            written && matches!(exit, Exit::Code(0, _)),
            Failure::new(Code::GitFailed, format!("Git could not {name} the commit."))
        );
        file.rewind()?;
        Ok(file)
    }

    /// Commits all changes. HEAD is the current commit if there were none.
    pub async fn commit(&self, step: &str, argument: &str) -> Result<CommitsToRecord> {
        let committing = || self.run(step, argument, None, Code::CommitFailed);
        let printed = match committing().await {
            Err(error) if error.to_string().contains(".lock ") => {
                self.run("unlock", "", None, Code::CommitFailed).await?;
                committing().await?
            }
            other => other?,
        };
        let printed = String::from_utf8_lossy(&printed.raw);
        let mut heads = printed.lines().rev().map(|line| self.parse_head(line));
        let current =
            heads.next().flatten().ok_or(Failure::new(Code::CommitFailed, "Git did not name the commit."))?;
        Ok(CommitsToRecord { current, template: heads.next().flatten() })
    }

    fn parse_head(&self, line: &str) -> Option<GitCommit> {
        let (sha, subject) = line.split_once(' ')?;
        let masked = Masker::new(&self.secrets).mask(subject.trim_end().as_bytes());
        let subject =
            String::from_utf8_lossy(&masked).chars().filter(|c| *c != '\0').take(SUBJECT_CHARS).collect();
        let is_sha = matches!(sha.len(), 40 | 64) && sha.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_sha.then(|| GitCommit { sha: sha.into(), subject })
    }
}
