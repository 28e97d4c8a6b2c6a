//! QEMU's command line.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Qemu;
use crate::drivers::microvm::vmm::Launcher;
use crate::drivers::microvm::{Hardware, KERNEL_CMDLINE, Memory};
use crate::sys::files::path_of;

/// Earlier releases open a memory file for writing even if they map it privately.
const FIRST_WITH_READ_ONLY_MEMORY: (u32, u32) = (8, 2);
/// Earlier releases can leave an operand in the flags when they emulate `cmpxchg16b`. The kernel's
/// allocator uses that instruction, and crashes if it is interrupted just then.
const FIRST_WITH_SOUND_CX16: (u32, u32) = (8, 0);
/// Turns `cmpxchg16b` off for the kernel only: programs built for x86-64-v2 would not start on a CPU without
/// it.
const KERNEL_WITHOUT_CX16: &str = " clearcpuid=141";

/// The descriptor numbers, inside QEMU, of its sockets to the worker.
pub struct SocketFds {
    pub agent: i32,
    pub qmp: i32,
}

impl Qemu {
    pub(super) fn add_arguments(
        &self,
        launcher: &mut Launcher,
        hardware: &Hardware,
        memory: Memory,
        SocketFds { agent, qmp }: SocketFds,
    ) -> Result<()> {
        let cpus = hardware.resources.cpus;
        let mib = hardware.resources.memory_mib;
        let backend = self.memory_backend(launcher, memory)?;
        let mut kernel_cmdline = format!("{KERNEL_CMDLINE} pci=off");
        let (accelerator, cpu) = match self.kvm {
            true => ("kvm", "host,-vmx,-svm"),
            false => {
                // On a busy host the kernel's own calibration fails, and its boot hangs.
                kernel_cmdline += &format!(" tsc=reliable tsc_early_khz={}", *TSC_KHZ);
                if self.release < FIRST_WITH_SOUND_CX16 {
                    kernel_cmdline += KERNEL_WITHOUT_CX16;
                }
                // With `erms` and `fsrm` the guest copies and zeroes with instructions that are emulated byte by byte.
                ("tcg,tb-size=128", "max,-la57,-svm,-erms,-fsrm")
            }
        };
        kernel_cmdline += " -- --serial";
        let Hardware { kernel, initramfs, image, volume, .. } = hardware;
        let mut arguments = format!(
            "-nodefaults -no-user-config -no-reboot -display none
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
             -machine microvm,memory-backend=ram,rtc=on -accel {accelerator} -cpu {cpu} -smp {cpus}
             -m {mib}M -object {backend},id=ram,size={mib}M -kernel {kernel} -initrd {initramfs}
             -chardev socket,id=console,fd=1 -serial chardev:console
             -chardev socket,id=qmp,fd={qmp} -mon chardev=qmp,mode=control"
        );

        // By default QEMU halts the guest when the host's disk is full, and nothing would notice.
        // To probe for locks it would open another file with a bare `O_RDWR`, beside the memory.
        arguments += &format!(
                " -drive id=image,if=none,format=raw,file.locking=off,readonly=on,file={image}
                  -drive id=volume,if=none,format=raw,file.locking=off,discard=unmap,werror=report,rerror=report,file={volume}
                  -device virtio-blk-device,drive=image -device virtio-blk-device,drive=volume
                  -chardev socket,id=agent,fd={agent} -device virtio-serial-device,max_ports=2
                  -device virtserialport,chardev=agent,name=berm"
);
        if memory.files().is_some() {
            // The saved state of the devices lacks the first and the last section of a whole migration.
            arguments +=
                " -incoming defer -S -global migration.send-configuration=off -machine suppress-vmdesc=on";
        }
        launcher.command.args(arguments.split_whitespace()).args(["-append", &kernel_cmdline]);
        Ok(())
    }

    fn memory_backend(&self, launcher: &mut Launcher, memory: Memory) -> Result<String> {
        let Some(files) = memory.files() else { return Ok("memory-backend-ram".into()) };
        let ram = path_of(&files.ram);
        let (options, path) = match self.release < FIRST_WITH_READ_ONLY_MEMORY {
            true => ("share=off", launcher.share_as_if_writable(&ram)?),
            false => ("share=off,readonly=on,rom=off", launcher.share_read_only(&ram)?),
        };
        Ok(format!("memory-backend-file,{options},mem-path={path}"))
    }
}

/// The frequency of the host's time stamp counter, which an emulated guest reads.
static TSC_KHZ: LazyLock<u64> = LazyLock::new(|| {
    // The fastest of several readings was not interrupted.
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
