//! Loads kernel modules in a MicroVM. No image has the modules of berm's kernel, so they come with the agent.
//!
//! The modules that a guest always needs are loaded at boot. When the kernel needs another, it runs the agent's
//! program again, in the place of `modprobe`.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::mount_bind;
use rustix::system::finit_module;

/// The name under which the kernel runs the agent's program. It works whichever folder is the root.
pub const LOADER: &str = "/proc/1/exe";
/// Holds the modules and their `index`, which `ops/images/kernel.sh` describes.
const ON_DEMAND_DIR: &str = "/run/berm/modules";
/// From `linux/module.h`.
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
/// The major number of the devices below.
const MISC_MAJOR: u32 = 10;
/// The path, minor number and mode of the devices that must exist before their module is loaded. Opening one
/// makes the kernel ask for the module.
const DEVICES: [(&str, u32, u32); 2] = [("/dev/net/tun", 200, 0o666), ("/dev/loop-control", 237, 0o660)];

/// Whether to load the vsock modules, which only the vsock transport needs.
#[derive(Clone, Copy, PartialEq)]
pub enum VsockModules {
    Load,
    Skip,
}

pub fn load_at_boot(vsock: VsockModules) -> Result<()> {
    let mut modules = fs::read_dir("/modules")?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        if vsock == VsockModules::Skip && module.to_string_lossy().contains("vsock") {
            continue;
        }
        load(&module, 0)?;
        fs::remove_file(&module)?;
    }
    Ok(())
}

pub fn enable_loading_on_demand() -> Result<()> {
    fs::create_dir_all(ON_DEMAND_DIR)?;
    mount_bind("/on-demand", ON_DEMAND_DIR).context("mount the kernel's modules")?;
    fs::write("/proc/sys/kernel/modprobe", LOADER)?;

    fs::create_dir_all("/dev/net")?;
    for (path, minor, mode) in DEVICES {
        mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(MISC_MAJOR, minor))?;
        rustix::fs::chmod(path, Mode::from(mode))?;
    }
    Ok(())
}

/// Loads the modules that have `name` as their name or alias. Does nothing if there are none.
pub fn load_on_demand(name: &str) -> Result<()> {
    let folder = Path::new(ON_DEMAND_DIR);
    let prefix = format!("{} ", name.replace('-', "_"));
    let index = fs::read_to_string(folder.join("index"))?;
    for files in index.lines().filter_map(|line| line.strip_prefix(&prefix)) {
        for file in files.split(' ') {
            load(&folder.join(file), MODULE_INIT_COMPRESSED_FILE)?;
        }
    }
    Ok(())
}

fn load(module: &Path, flags: i32) -> Result<()> {
    match finit_module(File::open(module)?, c"", flags) {
        // `NODEV` means that the module needs a CPU feature that this machine lacks. A generic module does the
        // same job.
        Ok(()) | Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        Err(error) => bail!("load {}: {error}", module.display()),
    }
}
