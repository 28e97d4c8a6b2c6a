//! The scripts that build the guests' kernel and default image. Both come from Debian 13 whatever the
//! host runs, so that there is one guest to test.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use url::Url;

use crate::sys::{programs, short_hash};

/// Finds a Debian mirror. Prepended to each build script.
const PRELUDE: &str = include_str!("../../../ops/images/debian.sh");
const KEYS: &str = include_str!("../../../ops/images/debian-13-keys.asc");
/// Runs the script `$0`, and forwards SIGTERM to every process that the script has started.
const FORWARD_SIGTERM: &str = r#"trap 'trap - TERM; kill 0' TERM; bash -c "$0" "$@" & wait $!"#;

pub struct BuildScript {
    /// What the script builds, for messages.
    product: &'static str,
    script: &'static str,
    /// Programs that the script calls, each with the package that has it.
    required_programs: &'static [(&'static str, &'static str)],
}

pub const KERNEL: BuildScript = BuildScript {
    product: "kernel",
    script: include_str!("../../../ops/images/kernel.sh"),
    required_programs: &[("apt-get", "apt"), ("depmod", "kmod"), ("zstd", "zstd")],
};
pub const DEFAULT_IMAGE: BuildScript = BuildScript {
    product: "default image",
    script: include_str!("../../../ops/images/default.sh"),
    required_programs: &[("mmdebstrap", "mmdebstrap")],
};

impl BuildScript {
    /// Changes with the scripts and with the mirror that was asked for.
    pub fn version(&self, mirror: Option<&Url>) -> String {
        short_hash([PRELUDE, self.script, mirror.map_or("", Url::as_str)].concat())
    }

    /// Creates `target` atomically. Progress goes to standard error.
    pub async fn build(&self, mirror: Option<&Url>, target: &Path) -> Result<()> {
        for (program, package) in self.required_programs {
            programs::find(program, package).with_context(|| format!("cannot build the {}", self.product))?;
        }
        eprintln!("Building the {} from Debian 13's packages. This is done once.", self.product);
        let work = target.with_extension("work");
        fs::remove_dir_all(&work).ok();
        fs::create_dir(&work)?;
        fs::write(work.join("debian-13-keys.asc"), KEYS)?;
        let mut script = Command::new("bash");
        script
            .args(["-c", FORWARD_SIGTERM, &[PRELUDE, self.script].concat(), self.product])
            .current_dir(&work);
        script.env("BERM_DEBIAN_MIRROR", mirror.map_or("", Url::as_str));
        script.stdin(Stdio::null()).stdout(io::stderr());
        let mut script = programs::spawn_with_death_signal(script, Signal::TERM)?;
        let status = tokio::task::spawn_blocking(move || script.wait()).await??;
        ensure!(status.success(), "the {} could not be built; the cause is above", self.product);
        rustix::fs::syncfs(File::open(&work)?)?;
        fs::rename(work.join("out"), target)?;
        Ok(fs::remove_dir_all(work)?)
    }
}
