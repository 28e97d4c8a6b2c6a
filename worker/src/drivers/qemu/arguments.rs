//! QEMU's command line.

use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Qemu;
use crate::drivers::Shape;
use crate::drivers::vmm::Launcher;

/// Raised with any change here that makes older snapshots unfit.
pub const REVISION: u32 = 1;

pub enum Memory<'a> {
    Anonymous,
    /// Writes go to the file.
    Shared(&'a Path),
    /// Starts as the file, and writes stay in the process.
    CopyOnWrite(&'a Path),
}

impl Qemu {
    /// A machine with a kernel and a console, and nothing else.
    pub(super) fn bare(&self, cpus: i32, memory_mib: i32, memory: Memory, init: &str) -> Result<Launcher> {
        let mut launcher = Launcher::new(&self.program);
        let backend = match memory {
            Memory::Anonymous => "memory-backend-ram".into(),
            Memory::Shared(file) => {
                format!("memory-backend-file,share=on,mem-path={}", launcher.share(file)?)
            }
            Memory::CopyOnWrite(file) => {
                format!("memory-backend-file,share=off,mem-path={}", launcher.share(file)?)
            }
        };
        let mut kernel_line = String::from("console=ttyS0 quiet panic=-1 reboot=t no_timer_check pci=off");
        let (accelerator, cpu) = match self.kvm {
            true => ("kvm", "host,-vmx,-svm"),
            false => {
                // On a busy host the kernel's own calibration fails, and its boot hangs.
                kernel_line += &format!(" tsc=reliable tsc_early_khz={}", *TSC_KHZ);
                ("tcg,tb-size=128", "max,-la57,-svm")
            }
        };
        let (vmlinux, initramfs) =
            (launcher.share(&self.kernel.vmlinux)?, launcher.share(&self.kernel.initramfs)?);
        launcher
            .command
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
            .args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"])
            .args(["-machine", "microvm,memory-backend=ram,rtc=on", "-accel", accelerator, "-cpu", cpu])
            .args(["-smp", &cpus.to_string(), "-m", &format!("{memory_mib}M")])
            .args(["-object", &format!("{backend},id=ram,size={memory_mib}M")])
            .args([
                "-kernel",
                &vmlinux,
                "-initrd",
                &initramfs,
                "-append",
                &format!("{kernel_line} -- {init}"),
            ]);
        Ok(launcher)
    }

    /// Adds the two disks, and the sockets of the agent and the monitor.
    pub(super) fn attach(
        launcher: &mut Launcher,
        shape: &Shape,
        volume: &Path,
        agent: i32,
        qmp: i32,
    ) -> Result<()> {
        let (image, volume) = (launcher.share(&shape.image)?, launcher.share(volume)?);
        // By default QEMU halts the guest when the host's disk is full, and nothing would notice.
        let volume_options = "discard=unmap,werror=report,rerror=report";
        launcher
            .command
            .args(["-drive", &format!("id=image,if=none,format=raw,readonly=on,file={image}")])
            .args(["-drive", &format!("id=volume,if=none,format=raw,{volume_options},file={volume}")])
            .args(["-device", "virtio-blk-device,drive=image", "-device", "virtio-blk-device,drive=volume"])
            .args([
                "-chardev",
                &format!("socket,id=agent,fd={agent}"),
                "-device",
                "virtio-serial-device,max_ports=2",
            ])
            .args(["-device", "virtserialport,chardev=agent,name=berm"])
            .args(["-chardev", &format!("socket,id=qmp,fd={qmp}"), "-mon", "chardev=qmp,mode=control"]);
        Ok(())
    }
}

/// An emulated guest reads the host's time stamp counter.
static TSC_KHZ: LazyLock<u64> = LazyLock::new(|| {
    // Of several readings, the one that was not interrupted.
    let reading = || {
        let readings = (0..20).map(|_| {
            // SAFETY: every x86-64 processor has the instruction.
            let (before, ticks) = (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
            (before.elapsed(), before, ticks)
        });
        readings.min().map_or((Instant::now(), 0), |(_, at, ticks)| (at, ticks))
    };
    let (start, first) = reading();
    std::thread::sleep(Duration::from_millis(30));
    let (end, last) = reading();
    (last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1000.0) as u64
});
