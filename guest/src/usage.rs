//! Measures the CPU time, memory and disk that the sandbox uses.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use berm_protocol::agent::{CGROUP_DIR, MEMORY_STATISTICS, Usage};

pub fn measure() -> Result<Usage> {
    let cpu = fs::read_to_string(Path::new(CGROUP_DIR).join("cpu.stat"))?;
    let memory = fs::read_to_string(MEMORY_STATISTICS)?;
    let disk = rustix::fs::statvfs("/")?;
    // The kernel counts files in memory, such as those in `/dev/shm`, as cache, though it cannot drop them.
    let files_in_memory = counter(&memory, &["shmem"]);
    Ok(Usage {
        cpu_time: Duration::from_micros(counter(&cpu, &["usage_usec"])),
        memory_bytes: counter(&memory, &["anon", "rss"]) + files_in_memory,
        cache_bytes: counter(&memory, &["file", "cache"]).saturating_sub(files_in_memory),
        disk_bytes: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
    })
}

/// Reads a line `name value` of a cgroup's statistics. `names` are the counter's names in cgroup v2 and v1.
fn counter(statistics: &str, names: &[&str]) -> u64 {
    let mut lines = statistics.lines().filter_map(|line| line.split_once(' '));
    lines.find(|(name, _)| names.contains(name)).and_then(|(_, value)| value.parse().ok()).unwrap_or(0)
}
