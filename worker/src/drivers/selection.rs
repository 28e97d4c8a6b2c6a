//! Which driver a worker uses, and why.

use std::path::Path;

use anyhow::Result;
use berm_types::sandboxes::Isolation;

use super::Driver;
use super::container::{self, Containers};
use super::microvm::{self, MicroVms};
use crate::settings::{DriverName, Settings};

pub struct DriverChoice {
    /// Never `Auto`.
    pub name: DriverName,
    /// The reason for the choice, for logs and `berm doctor`.
    pub why: String,
    microvms: Option<MicroVms>,
}

impl DriverChoice {
    /// Checks that the driver can work here. For a MicroVM this builds the kernel if need be.
    pub async fn select(settings: &Settings) -> Result<Self> {
        match settings.driver {
            DriverName::Container => {
                container::check_host()?;
                let why =
                    "it was asked for; sandboxes share the host's kernel, so run only code you trust".into();
                Ok(Self { name: DriverName::Container, why, microvms: None })
            }
            DriverName::CloudHypervisor => Self::cloud_hypervisor(settings).await,
            DriverName::Qemu => Self::qemu(settings, None).await,
            DriverName::Auto => match Self::cloud_hypervisor(settings).await {
                Ok(choice) => Ok(choice),
                Err(cloud_hypervisor_error) => Self::qemu(settings, Some(cloud_hypervisor_error)).await,
            },
        }
    }

    async fn cloud_hypervisor(settings: &Settings) -> Result<Self> {
        let microvms = MicroVms::cloud_hypervisor(settings).await?;
        let why = format!("{} ran a trial guest on KVM", microvms.version());
        Ok(Self::of_microvms(DriverName::CloudHypervisor, why, microvms))
    }

    async fn qemu(settings: &Settings, cloud_hypervisor_error: Option<anyhow::Error>) -> Result<Self> {
        let (microvms, no_kvm) = MicroVms::qemu(settings).await?;
        let why = match (no_kvm, cloud_hypervisor_error) {
            (Some(cause), _) => format!("MicroVMs are emulated, and so slow, because {cause:#}"),
            (None, Some(cause)) => format!("it ran a trial guest on KVM, and {cause:#}"),
            (None, None) => "it ran a trial guest on KVM".into(),
        };
        Ok(Self::of_microvms(DriverName::Qemu, why, microvms))
    }

    fn of_microvms(name: DriverName, mut why: String, microvms: MicroVms) -> Self {
        if let Some(fault) = microvms.snapshot_fault() {
            why += &format!("; every start is a cold boot and nothing hibernates, because {fault}");
        }
        Self { name, why, microvms: Some(microvms) }
    }

    pub fn isolation(&self) -> Isolation {
        if self.name == DriverName::Container { Isolation::Container } else { Isolation::Microvm }
    }

    /// Also cleans up the guests that an earlier worker in `folder` left running.
    pub(crate) async fn start_driver(&self, folder: &Path, volumes: &Path) -> Result<Box<dyn Driver>> {
        container::clean_up_leftovers(folder, volumes).await?;
        let vmms_folder = folder.join("vmms");
        microvm::clean_up_leftovers(&vmms_folder)?;
        Ok(match &self.microvms {
            Some(microvms) => Box::new(microvms.with_vmms_folder(vmms_folder)),
            None => Box::new(Containers::new(folder)?),
        })
    }
}
