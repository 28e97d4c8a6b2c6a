//! The VM configuration for cloud-hypervisor.

use cloud_hypervisor_client::models::{
    ConsoleConfig, ConsoleMode, CpusConfig, DiskConfig, ImageType, MemoryConfig, MemoryZoneConfig,
    PayloadConfig, SerialConfig, VmConfig, VsockConfig,
};

use crate::drivers::microvm::vmm::VMM_FOLDER;
use crate::drivers::microvm::{Hardware, KERNEL_CMDLINE};

/// The socket in the VMM's folder that connects to the guest's vsock ports.
pub const VSOCK: &str = "vsock";
/// The lowest vsock address that a guest can have. Guests never see each other, so all use the same address.
const GUEST_CID: i64 = 3;

pub fn vm_config(hardware: &Hardware) -> VmConfig {
    let cpus = hardware.resources.cpus;
    let bytes = i64::from(hardware.resources.memory_mib) << 20;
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
                shared: Some(false),
                ..MemoryZoneConfig::new("ram".into(), bytes)
            }]),
            ..MemoryConfig::new(0)
        }),
        disks: Some(vec![disk(&hardware.image, true), disk(&hardware.volume, false)]),
        vsock: Some(VsockConfig::new(GUEST_CID, format!("{VMM_FOLDER}/{VSOCK}"))),
        serial: Some(SerialConfig::new(ConsoleMode::Tty)),
        console: Some(ConsoleConfig::new(ConsoleMode::Off)),
        ..VmConfig::new(PayloadConfig {
            kernel: Some(hardware.kernel.clone()),
            initramfs: Some(hardware.initramfs.clone()),
            cmdline: Some(format!("{KERNEL_CMDLINE} -- --vsock")),
            ..PayloadConfig::new()
        })
    }
}
