//! `berm run`, following a Run's output, and turning its outcome into an exit code.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Read, Write, stderr, stdin, stdout};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berm_types::checkpoints::CheckpointStatus;
use berm_types::failure::Failure;
use berm_types::id::RunId;
use berm_types::processes::OutputStream;
use berm_types::runs::{ExecStatus, NewRun, OUTPUT_LIMIT_BYTES, Run};
use clap::{Args, value_parser};
use reqwest::Method;

use super::api::{Api, with_explicit_null};
use super::interrupt::InterruptHandler;
use super::printing::{note, spinner};
use super::reply::WithJson;
use super::sandboxes::{ENVIRONMENT, Target};
use super::{Client, parse_key_value};

/// The exit code that `timeout` uses.
const EXIT_TIMED_OUT: u8 = 124;
/// The exit code that a shell uses for Ctrl-C.
pub const EXIT_CANCELLED: u8 = 130;
/// The most that a million characters take. The API checks the exact limit.
const STDIN_BYTES: u64 = 4_000_000;
const RECONNECT_DELAY: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Command {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    script: Script,
    #[command(flatten)]
    options: Options,
    /// The id of the Session to continue
    #[arg(long)]
    session: Option<String>,
    /// The user to run as [default: the Environment's user, or else root]
    #[arg(long, short)]
    user: Option<String>,
    /// Read this command's standard input to its end, and pass it to the Run. It must be text, of at most a
    /// million characters
    #[arg(long, short = 'i', conflicts_with = "prompt")]
    stdin: bool,
    /// Print the Run's standard error on standard error. By default both streams go to standard output, in the
    /// exact order in which they were written
    #[arg(long)]
    separate_streams: bool,
    /// Print the Run's id and exit, without waiting for the Run to end
    #[arg(long, short)]
    detach: bool,
}

#[derive(Args)]
pub struct Script {
    /// The command. A single argument is run as a Bash script. Several arguments are run as a program and its
    /// arguments, with no shell expansion.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Script {
    pub fn text(&self) -> Result<String> {
        to_script(&self.command)
    }
}

/// A single word is already a script. Several words are quoted, so that Bash passes each on unchanged.
pub fn to_script(words: &[String]) -> Result<String> {
    match words {
        [script] => Ok(script.clone()),
        [script, flag, ..] if script.contains(' ') && !script.starts_with(['/', '.']) => {
            bail!("{flag:?} follows a whole script; berm's own flags go before that")
        }
        words => Ok(shlex::try_join(words.iter().map(String::as_str))?),
    }
}

#[derive(Args)]
#[group(id = "run")]
pub struct Options {
    /// Send the text to the Environment's harness as a prompt, instead of running it as a command
    #[arg(long)]
    pub prompt: bool,
    /// Set an environment variable for the Run
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    pub env: Vec<(String, String)>,
    /// Pass a variable from your shell to the Run as a secret. The value is stored encrypted, and is masked
    /// in the Run's output
    #[arg(long, value_name = "NAME")]
    secret_env: Vec<String>,
    /// The folder that the Run starts in [default: /workspace]
    #[arg(long)]
    pub cwd: Option<String>,
    /// Kill the Run after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..=86_400))]
    pub timeout: u32,
}

impl Options {
    /// Reads the variables that `--secret-env` names from this process's environment.
    pub fn read_secrets(&self) -> Result<BTreeMap<String, String>> {
        read_secrets("--secret-env", &self.secret_env)
    }

    /// `text` is the command, or with `--prompt` the prompt.
    fn request(&self, text: &str) -> Result<NewRun> {
        let mut request = NewRun {
            env: Some(self.env.iter().cloned().collect()),
            secret_env: Some(self.read_secrets()?),
            cwd: self.cwd.clone(),
            timeout_seconds: Some(self.timeout.into()),
            ..NewRun::default()
        };
        if self.prompt {
            request.prompt = Some(text.into());
        } else {
            request.command = Some(text.into());
        }
        Ok(request)
    }
}

/// Reads variables from this process's environment. `flag` is the option that named them.
pub fn read_secrets(flag: &str, names: &[String]) -> Result<BTreeMap<String, String>> {
    names.iter().map(|name| Ok((name.clone(), read_secret(flag, name)?))).collect()
}

pub fn read_secret(flag: &str, name: &str) -> Result<String> {
    // The error names no variable, in case the user passed the secret itself.
    std::env::var(name)
        .ok()
        .with_context(|| format!("{flag} takes the name of a variable that is exported, and in UTF-8"))
}

fn read_standard_input() -> Result<String> {
    let mut text = String::new();
    let read = stdin().take(STDIN_BYTES + 1).read_to_string(&mut text);
    let advice = "`berm env push` takes any file";
    ensure!(text.len() as u64 <= STDIN_BYTES, "standard input is over a million characters; {advice}");
    read.with_context(|| format!("--stdin takes a million characters of UTF-8 text; {advice}"))?;
    Ok(text)
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        let text = if self.options.prompt { self.script.command.join(" ") } else { self.script.text()? };
        let stdin = self.stdin.then(read_standard_input).transpose()?;
        let separate_streams = self.separate_streams.then_some(true);
        let request = NewRun {
            session_id: self.session,
            user: self.user,
            stdin,
            separate_streams,
            ..self.options.request(&text)?
        };
        let request = with_explicit_null(&request, "", "sessionId")?;
        let path = ENVIRONMENT.resolve_path(api, &self.target.name).await? + "/runs";
        let interrupts = InterruptHandler::install()?;
        let queued: WithJson<Run> = interrupts.submit(api.post(&path, &request)).await?;
        if self.detach {
            printer.summary(&queued, queued.id.as_str())?;
            return Ok(ExitCode::SUCCESS);
        }
        let run = interrupts.wait_or_cancel(api, &queued.job_id, watch(client, &queued)).await?;
        if self.options.prompt
            && !printer.json
            && let Some(session) = &run.session_id
        {
            note(&format!("To go on with this Session: --session {session}"));
        }
        warn_if_input_is_unread("pass --stdin, or `push` it as a file first");
        exit_code_of_run(&run)
    }
}

/// Call this after the command has ended, so that a program that pipes into berm has had time to write.
pub fn warn_if_input_is_unread(advice: &str) {
    if !stdin().is_terminal() && rustix::io::ioctl_fionread(stdin()).is_ok_and(|unread| unread > 0) {
        note(&format!("berm: standard input is not passed on; {advice}"));
    }
}

/// Passes all of a Run's output, or of one stream, to `on_chunk`. Reconnects as needed, and returns the finished
/// Run.
async fn follow_output(
    api: &Api,
    id: &RunId,
    stream: Option<OutputStream>,
    mut on_chunk: impl FnMut(&[u8]) -> std::io::Result<()>,
) -> Result<WithJson<Run>> {
    let stream = stream.map(|stream| format!("&stream={stream}")).unwrap_or_default();
    let mut offset = 0;
    let mut finished_run = None;
    loop {
        let path = format!("/v1/runs/{id}/output?follow=true&offset={offset}{stream}");
        let mut response =
            api.with_retries(async || api.send_once(api.request(Method::GET, &path)).await).await?;
        let ended_cleanly = loop {
            match response.chunk().await {
                Ok(Some(chunk)) => {
                    on_chunk(&chunk)?;
                    offset += chunk.len();
                }
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if !ended_cleanly {
            tokio::time::sleep(RECONNECT_DELAY).await;
            continue;
        }
        // Some proxies end a broken stream as if it were complete. So the output is only known to be
        // complete after a stream that was opened when the Run had already finished.
        if let Some(run) = finished_run {
            return Ok(run);
        }
        let run: WithJson<Run> = api.get(&format!("/v1/runs/{id}")).await?;
        if run.finished_at.is_some() {
            finished_run = Some(run);
        }
    }
}

/// Prints a Run's output as it arrives, or with `--json` the finished Run.
pub async fn watch(Client { api, printer }: &Client, run: &Run) -> Result<WithJson<Run>> {
    let spinner = spinner("Running");
    let printed_bytes = AtomicUsize::new(0);
    let print = |target: &mut dyn Write, chunk: &[u8]| {
        if !spinner.is_finished() {
            spinner.finish_and_clear();
        }
        printed_bytes.fetch_add(chunk.len(), Ordering::Relaxed);
        target.write_all(chunk)?;
        target.flush()
    };
    let run = if printer.json {
        api.wait_for_run(&run.id).await?
    } else if run.separate_streams {
        let output =
            follow_output(api, &run.id, Some(OutputStream::Stdout), |chunk| print(&mut stdout(), chunk));
        let errors =
            follow_output(api, &run.id, Some(OutputStream::Stderr), |chunk| print(&mut stderr(), chunk));
        tokio::try_join!(output, errors)?.0
    } else {
        follow_output(api, &run.id, None, |chunk| print(&mut stdout(), chunk)).await?
    };
    spinner.finish_and_clear();
    if printed_bytes.into_inner() >= OUTPUT_LIMIT_BYTES {
        note("berm: only the first 64 MiB of output are kept");
    } else if run.output_incomplete {
        note("berm: the end of the Run's output may be lost");
    }
    printer.json_or(&run, || Ok(()))?;
    Ok(run)
}

/// Like [`exit_code`], but a completed Run whose files were not saved is an error.
pub fn exit_code_of_run(run: &Run) -> Result<ExitCode> {
    if run.status == ExecStatus::Completed && run.checkpoint.status == CheckpointStatus::Failed {
        let code = require_exit_code(run.exit_code)?;
        let cause = run.error.as_ref().map_or("", |error| &error.message);
        bail!("it exited with {code}, but its files were not saved: {cause}");
    }
    exit_code(run.status, run.exit_code, run.error.as_ref())
}

/// Chooses berm's exit code for a finished Run or App command, and notes anything unusual about its end.
pub fn exit_code(status: ExecStatus, guest_code: Option<i32>, error: Option<&Failure>) -> Result<ExitCode> {
    let cause = error.map(|error| error.message.as_str());
    let (code, remark) = match status {
        ExecStatus::Completed => (require_exit_code(guest_code)?, cause),
        ExecStatus::TimedOut => (EXIT_TIMED_OUT, Some("timed out")),
        ExecStatus::Cancelled => (EXIT_CANCELLED, Some("cancelled")),
        _ => bail!("{status}: {}", cause.unwrap_or("it may have had any effect, and is not run again")),
    };
    if let Some(remark) = remark {
        note(&format!("berm: {remark}"));
    }
    Ok(code.into())
}

fn require_exit_code(guest_code: Option<i32>) -> Result<u8> {
    guest_code.and_then(|code| u8::try_from(code).ok()).context("it has no exit code")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn bash_gets_each_word_as_it_was_given(words in prop::collection::vec(r#"[a-b '"$`\\*{},;#~!=\n\té-]{0,6}"#, 1..5)) {
            let script = super::to_script(&[vec!["printf".into(), r"%s\0".into()], words.clone()].concat()).unwrap();
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            prop_assert_eq!(String::from_utf8(output.stdout).unwrap(), words.join("\0") + "\0");
        }
    }
}
