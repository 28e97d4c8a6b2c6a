//! The flags for the size of a sandbox.

use berm_types::environments::WantedResources;
use clap::Args;

#[derive(Args)]
pub struct SizeOptions {
    /// The number of CPUs [default: 1]
    #[arg(long)]
    cpus: Option<u32>,
    /// The memory, in MiB [default: 2048]
    #[arg(long)]
    memory_mib: Option<u32>,
    /// The writable disk space, in MiB. A built image fixes the size at what its build had [default: 10240]
    #[arg(long)]
    disk_mib: Option<u32>,
}

impl SizeOptions {
    pub fn wanted(&self) -> WantedResources {
        // A number that does not fit stays too large, and the API reports the allowed range.
        let saturate = |number: u32| i32::try_from(number).unwrap_or(i32::MAX);
        WantedResources {
            cpus: self.cpus.map(saturate),
            memory_mib: self.memory_mib.map(saturate),
            disk_mib: self.disk_mib.map(saturate),
        }
    }
}
