//! The machine that cloud-hypervisor is asked for.

use cloud_hypervisor_client::models::{
    ConsoleConfig, ConsoleMode, CpusConfig, DiskConfig, ImageType, MemoryConfig, MemoryZoneConfig,
    PayloadConfig, SerialConfig, VmConfig, VsockConfig,
};

use crate::drivers::microvm::vmm::ROOM;
use crate::drivers::microvm::{Hardware, KERNEL_LINE};

/// The socket in the VMM's room that leads to the guest's ports.
pub const VSOCK: &str = "vsock";
/// The lowest address that a guest can have. No two guests see each other's.
const GUEST_CID: i64 = 3;

/// Of `shared` memory, a snapshot writes only the pages that the guest has touched.
pub fn of(hardware: &Hardware, shared: bool) -> VmConfig {
    let (cpus, bytes) = (hardware.resources.cpus, i64::from(hardware.resources.memory_mib) << 20);
    let disk = |path: &String, readonly| DiskConfig {
        path: Some(path.clone()),
        readonly: Some(readonly),
        // Left to guess, the VMM would believe a qcow2 header that the guest wrote.
        image_type: Some(ImageType::Raw),
        ..DiskConfig::new()
    };

    VmConfig {
        cpus: Some(CpusConfig { nested: Some(false), ..CpusConfig::new(cpus, cpus) }),
        memory: Some(MemoryConfig {
            zones: Some(vec![MemoryZoneConfig {
                shared: Some(shared),
                ..MemoryZoneConfig::new("ram".into(), bytes)
            }]),
            ..MemoryConfig::new(0)
        }),
        disks: Some(vec![disk(&hardware.image, true), disk(&hardware.volume, false)]),
        vsock: Some(VsockConfig::new(GUEST_CID, format!("{ROOM}/{VSOCK}"))),
        serial: Some(SerialConfig::new(ConsoleMode::Tty)),
        console: Some(ConsoleConfig::new(ConsoleMode::Off)),
        ..VmConfig::new(PayloadConfig {
            kernel: Some(hardware.kernel.clone()),
            initramfs: Some(hardware.initramfs.clone()),
            cmdline: Some(format!("{KERNEL_LINE} -- --vsock")),
            ..PayloadConfig::new()
        })
    }
}
