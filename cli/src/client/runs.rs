//! `berm run`, and following a Run.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use reqwest::Method;
use serde_json::{Value, json};

use super::api::Api;
use super::printing::{note, spinner};
use super::sandboxes::{ENVIRONMENT, Target};
use super::{Client, jobs, object, pair, text};

/// As `timeout` and the shell have them.
const TIMED_OUT: u8 = 124;
pub const CANCELLED: u8 = 130;
const OUTPUT_LIMIT: usize = berm_types::runs::OUTPUT_LIMIT_BYTES;

#[derive(Args)]
pub struct Command {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    script: Script,
    #[command(flatten)]
    options: Options,
    /// The Session to go on with
    #[arg(long)]
    session: Option<String>,
    /// Print the Run's id, and leave it to go on
    #[arg(long, short)]
    detach: bool,
}

#[derive(Args)]
pub struct Script {
    /// One word is a script for Bash. Several are a program and its arguments, each taken as it is. It gets no input
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Script {
    pub fn text(&self) -> Result<String> {
        joined(&self.command)
    }
}

pub fn joined(words: &[String]) -> Result<String> {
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
    /// Give the text to the Environment's harness as a prompt
    #[arg(long)]
    pub prompt: bool,
    /// A variable for it
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = pair)]
    pub env: Vec<(String, String)>,
    /// Pass on a variable of this shell, encrypted, and masked in all that it prints
    #[arg(long, value_name = "NAME")]
    secret_env: Vec<String>,
    /// Where it starts [default: /workspace]
    #[arg(long)]
    pub cwd: Option<String>,
    /// When it is killed
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..=86_400))]
    timeout: u32,
}

impl Options {
    /// The request for a Run.
    pub fn body(&self, text: &str) -> Result<Value> {
        let secret = |name: &String| match std::env::var(name) {
            Ok(value) => Ok((name.clone(), value)),
            Err(_) => bail!("--secret-env takes the name of a variable that is exported, and in UTF-8"),
        };
        Ok(json!({
            if self.prompt { "prompt" } else { "command" }: text,
            "env": object(&self.env),
            "secretEnv": object(&self.secret_env.iter().map(secret).collect::<Result<Vec<_>>>()?),
            "cwd": self.cwd,
            "timeoutSeconds": self.timeout,
        }))
    }
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        let script = if self.options.prompt { self.script.command.join(" ") } else { self.script.text()? };
        let mut body = self.options.body(&script)?;
        body["sessionId"] = self.session.into();
        let path = ENVIRONMENT.path(api, &self.target.name).await? + "/runs";
        let interrupt = jobs::Interrupt::listen()?;
        let run = interrupt.outlast(api.post(&path, body)).await?;
        if self.detach {
            return printer.field(&run, "/id").map(|()| ExitCode::SUCCESS);
        }
        let run = interrupt.cancelling(api, text(&run["jobId"]), watch(client, text(&run["id"]))).await?;
        if let (true, Some(session)) = (self.options.prompt && !printer.json, run["sessionId"].as_str()) {
            note(&format!("To go on with this Session: --session {session}"));
        }
        remark_on_input();
        exit_code(&run, &run["exitCode"])
    }
}

/// Asked at the end, when a pipe has had time to fill.
pub fn remark_on_input() {
    if !stdin().is_terminal() && rustix::io::ioctl_fionread(stdin()).is_ok_and(|waiting| waiting > 0) {
        note("berm: standard input is not passed on; `push` it as a file first");
    }
}

/// Passes on the Run's output from its start until it has settled, across any break in the connection.
pub async fn follow(
    api: &Api,
    id: &str,
    mut each: impl FnMut(&[u8]) -> std::io::Result<()>,
) -> Result<Value> {
    let (mut offset, mut ended) = (0, None);
    loop {
        let path = format!("/v1/runs/{id}/output?follow=true&offset={offset}");
        let mut response = api.retrying(async || api.send(api.request(Method::GET, &path)).await).await?;
        loop {
            match response.chunk().await {
                Ok(Some(piece)) => each(&piece).map(|()| offset += piece.len())?,
                // Some proxies end a stream that broke off as if it were whole. So only one that began
                // after the Run's end is sure to have had everything.
                Ok(None) => match ended {
                    Some(run) => return Ok(run),
                    None => {
                        let run = api.get(&format!("/v1/runs/{id}")).await?;
                        ended = Some(run).filter(|run| !run["finishedAt"].is_null());
                        break;
                    }
                },
                Err(_) => break tokio::time::sleep(std::time::Duration::from_millis(250)).await,
            }
        }
    }
}

/// Prints the output as it comes, or else the settled Run as JSON.
pub async fn watch(Client { api, printer }: &Client, id: &str) -> Result<Value> {
    let (waiting, mut bytes) = (spinner("Running"), 0);
    let print = |piece: &[u8]| {
        if !waiting.is_finished() {
            waiting.finish_and_clear();
        }
        bytes += piece.len();
        stdout().write_all(piece).and_then(|()| stdout().flush())
    };
    let run = if printer.json {
        api.ended(&format!("/v1/runs/{id}")).await?
    } else {
        follow(api, id, print).await?
    };
    waiting.finish_and_clear();
    if bytes >= OUTPUT_LIMIT {
        note("berm: only the first 64 MiB of output are kept");
    } else if run["outputIncomplete"] == true {
        note("berm: the end of the Run's output may be lost");
    }
    printer.either(&run, || Ok(())).map(|()| run)
}

/// Of a Run or an App's command that has ended.
pub fn exit_code(ended: &Value, code: &Value) -> Result<ExitCode> {
    let (status, cause) = (text(&ended["status"]), ended["error"]["message"].as_str());
    let code = match status {
        "completed" => {
            code.as_u64().and_then(|code| u8::try_from(code).ok()).context("it has no exit code")?
        }
        "timed_out" => TIMED_OUT,
        "cancelled" => CANCELLED,
        _ => bail!("{status}: {}", cause.unwrap_or("it may have had any effect, and is not run again")),
    };
    ensure!(
        status != "completed" || ended["checkpoint"]["status"] != "failed",
        "it exited with {code}, but its files were not saved: {}",
        cause.unwrap_or_default()
    );
    match (status, cause) {
        ("completed", None) => {}
        ("completed", Some(cause)) => note(&format!("berm: {cause}")),
        _ => note(&format!("berm: {}", status.replace('_', " "))),
    }
    Ok(code.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn bash_gets_each_word_as_it_was_given(words in prop::collection::vec(r#"[a-b '"$`\\*{},;#~!=\n\té-]{0,6}"#, 1..5)) {
            let script = super::joined(&[vec!["printf".into(), r"%s\0".into()], words.clone()].concat()).unwrap();
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            prop_assert_eq!(String::from_utf8(output.stdout).unwrap(), words.join("\0") + "\0");
        }
    }
}
