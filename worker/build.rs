//! Builds the guest agent as a static executable, for the worker to embed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for input in ["../guest", "../crates/protocol", "../crates/sandbox-os", "../Cargo.toml", "../Cargo.lock"]
    {
        println!("cargo::rerun-if-changed={input}");
    }
    // OUT_DIR is <target>/<profile>/build/<package>/out. One build of the agent serves all profiles.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out.ancestors().nth(4).ok_or("OUT_DIR is not in a target folder")?.join("guest");

    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--package", "berm-agent", "--profile", "agent", "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build".into());
    }
    fs::copy(target_dir.join(TARGET).join("agent/berm-agent"), out.join("berm-agent"))?;
    Ok(())
}
