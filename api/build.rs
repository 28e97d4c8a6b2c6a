//! Bundles the console with its libraries from npm, for the API to embed.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const NPM_FILES: [&str; 2] = ["package.json", "package-lock.json"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for input in NPM_FILES.iter().chain(&["src", "tsconfig.json"]) {
        println!("cargo::rerun-if-changed=console/{input}");
    }

    // A build script may write only to OUT_DIR, so the libraries are installed there, beside a copy of the sources.
    for file in NPM_FILES.iter().chain(&["tsconfig.json"]) {
        fs::copy(format!("console/{file}"), out.join(file))?;
    }
    fs::remove_dir_all(out.join("src")).ok();
    run(Command::new("cp").args(["-R", "console/src"]).arg(&out))?;
    let install =
        ["ci", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund", "--no-update-notifier"];
    run(Command::new("npm").args(install).current_dir(&out))?;
    let bundle =
        ["src/main.tsx", "--bundle", "--minify", "--format=esm", "--outdir=bundle", "--log-level=warning"];
    run(Command::new(out.join("node_modules/.bin/esbuild")).args(bundle).current_dir(&out))?;

    // The libraries' licences ask that their texts go wherever their code does.
    let mut licenses = String::new();
    for library in ["@xterm/xterm", "diff", "preact"] {
        let text = fs::read_to_string(out.join("node_modules").join(library).join("LICENSE"))?;
        licenses += &format!("{library}\n\n{text}\n\n");
    }
    Ok(fs::write(out.join("bundle/licenses.txt"), licenses)?)
}

fn run(command: &mut Command) -> Result<(), String> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{command:?} ended with {status}")),
        Err(error) => {
            Err(format!("{command:?} did not start: {error}. The console needs npm, and Node 18 or later"))
        }
    }
}
