//! Which driver a worker uses, and why.

use std::path::Path;

use anyhow::Result;
use berm_core::sandboxes::Isolation;

use super::Driver;
use super::container::{self, Containers};
use super::qemu::Qemu;
use crate::settings::Settings;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum, strum::IntoStaticStr, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum DriverName {
    Auto,
    Qemu,
    Container,
}

pub struct Choice {
    /// Never `Auto`.
    pub name: DriverName,
    pub why: String,
    qemu: Option<Qemu>,
}

impl Choice {
    /// Checks that the driver can work here. For a MicroVM this builds the kernel if need be.
    pub async fn make(settings: &Settings) -> Result<Self> {
        if settings.driver == DriverName::Container {
            container::check_host()?;
            let why =
                "it was asked for; sandboxes share the host's kernel, so run only code you trust".into();
            return Ok(Self { name: DriverName::Container, why, qemu: None });
        }
        let (qemu, no_kvm) = Qemu::probe(settings).await?;
        let why = match no_kvm {
            None => "KVM booted a trial guest".into(),
            Some(cause) => format!("MicroVMs are emulated, and so slow, because {cause}"),
        };
        Ok(Self { name: DriverName::Qemu, why, qemu: Some(qemu) })
    }

    pub fn isolation(&self) -> Isolation {
        if self.name == DriverName::Container { Isolation::Container } else { Isolation::Microvm }
    }

    /// Also sweeps up what an earlier worker in `folder` has left running.
    pub(crate) async fn driver(&self, folder: &Path, volumes: &Path) -> Result<Box<dyn Driver>> {
        container::sweep(folder, volumes).await?;
        Ok(match &self.qemu {
            Some(qemu) => Box::new(qemu.clone()),
            None => Box::new(Containers::new(folder)?),
        })
    }
}
