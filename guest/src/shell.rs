//! Builds the command that starts a shell, with its environment variables, user and cgroup.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berm_protocol::agent::{DEFAULT_PATH, Exec, IMAGE_ENV, Prepare, Role, SHELLS};
use rustix::fs::Gid;

use crate::cgroup::Cgroup;
use crate::network;
use crate::privileges::{ChildSetup, Grouping, ModeOverride};
use crate::users::Identity;

/// Nobody is there to answer, so nothing should page or prompt.
const UNATTENDED_ENV: [(&str, &str); 6] = [
    ("TERM", "dumb"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("DEBIAN_FRONTEND", "noninteractive"),
];

/// Whether a person may be there to answer the process.
#[derive(Clone, Copy, PartialEq)]
pub enum Interactivity {
    Unattended,
    /// The process's standard input is a terminal.
    Terminal,
}

/// Without a script or a program, the shell is interactive. The caller connects its input and output.
pub fn command(
    exec: &Exec,
    user: &Identity,
    interactivity: Interactivity,
    sandbox: &Prepare,
    cgroup: &Cgroup,
) -> Result<Command> {
    crate::files::ensure_workdir(sandbox).context("create the working folder")?;
    let cwd = Path::new(&sandbox.workdir).join(&exec.cwd);
    ensure!(cwd.is_dir(), "the folder {} does not exist", cwd.display());
    let mut command = command_line(exec)?;
    command.current_dir(cwd).env_clear().env("PATH", DEFAULT_PATH).env("HOME", &user.home);
    if !exec.has_bare_env {
        add_usual_variables(&mut command, user, interactivity, sandbox);
    }
    command.envs(exec.env.iter().cloned());

    let mode_override = match exec.role {
        Role::UserWithServerAccess | Role::Server => Some(ModeOverride::new(sandbox)?),
        Role::User => None,
    };
    let grouping = match interactivity {
        Interactivity::Terminal => Grouping::SessionWithTerminal,
        Interactivity::Unattended if exec.argv.is_empty() => Grouping::Session,
        Interactivity::Unattended => Grouping::GroupWithoutLeader,
    };
    let setup = ChildSetup {
        role: exec.role,
        grouping,
        uid: user.uid,
        gid: user.gid,
        // As after a login, the primary group is among them, so that a setgid program cannot drop it.
        groups: [user.gid].iter().chain(&user.groups).copied().map(Gid::from_raw).collect(),
        may_gain_privileges: user.may_gain_privileges,
        cpus: sandbox.cpus,
        cgroup_procs: cgroup.open_procs_file()?,
        mode_override,
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(move || setup.apply()) };
    Ok(command)
}

/// The shell that commands run in.
pub fn find() -> Option<&'static str> {
    SHELLS.into_iter().find(|shell| Path::new(shell).is_file())
}

/// The variables that the image has set with `ENV`.
pub fn image_variables() -> BTreeMap<String, String> {
    let content = std::fs::read_to_string(IMAGE_ENV).unwrap_or_default();
    let pairs = content.split('\0').filter_map(|variable| variable.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

fn add_usual_variables(
    command: &mut Command,
    user: &Identity,
    interactivity: Interactivity,
    sandbox: &Prepare,
) {
    match interactivity {
        Interactivity::Terminal => command.env("TERM", "xterm-256color"),
        Interactivity::Unattended => command.envs(UNATTENDED_ENV),
    };
    command.env("LANG", "C.UTF-8").env("USER", &user.name).env("LOGNAME", &user.name);
    // Without `SHELL`, Bash would look the user up at each start.
    command.envs(find().map(|shell| ("SHELL", shell)));
    command.envs(network::trust_variables(sandbox)).envs(image_variables());
}

/// The shell command that puts the `PATH` of the image or of the request back in front, if either has one.
/// A login shell needs this, because its profile may replace `PATH`.
fn path_restoration(exec: &Exec) -> Option<String> {
    let requested = exec.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, value)| value.clone());
    let path = requested.or_else(|| image_variables().remove("PATH")).filter(|path| path != DEFAULT_PATH)?;
    Some(format!("PATH={}:$PATH; ", shlex::try_quote(&path).ok()?))
}

fn command_line(exec: &Exec) -> Result<Command> {
    // This is how E2B's SDKs run every command.
    if let [program, login, dash_c, script] = &exec.argv[..]
        && [program, login, dash_c] == ["/bin/bash", "-l", "-c"]
        && !exec.has_bare_env
        && let Some(restoration) = path_restoration(exec)
    {
        let mut command = Command::new(program);
        command.args([login, dash_c]).arg(restoration + script);
        return Ok(command);
    }
    if let [program, arguments @ ..] = &exec.argv[..] {
        let mut command = Command::new(program);
        command.args(arguments);
        return Ok(command);
    }
    let shell = find().context("the image has neither bash nor /bin/sh")?;
    let mut command = Command::new(shell);
    command.arg0(shell.rsplit('/').next().unwrap_or(shell));
    if !exec.script.is_empty() {
        command.args(["-c", "--", &exec.script]);
    }
    Ok(command)
}
