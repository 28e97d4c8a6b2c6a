//! Loop devices. Each detaches itself once nothing has it open or mounted.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use anyhow::{Context, Result};
use berm_sandbox_os::sys::ioctl;
use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
    loop_config, loop_info64,
};

pub struct LoopDevice {
    pub path: PathBuf,
    device: File,
}

impl LoopDevice {
    pub fn read_only(file: &Path) -> Result<Self> {
        Self::attach(&File::open(file)?)
    }

    /// Reuses the device that a dead worker left on this file, if any: two devices would mean two mounts that
    /// corrupt each other.
    pub fn writable(file: &Path) -> Result<Self> {
        match Self::find_attached(file)? {
            Some(device) => Ok(device),
            None => Self::attach(&File::options().read(true).write(true).open(file)?),
        }
    }

    /// The loop device that is already attached to `file`, if any.
    pub fn find_attached(file: &Path) -> Result<Option<Self>> {
        let file = fs::metadata(file)?;
        let bound =
            fs::read_dir("/sys/block")?.flatten().filter(|device| device.path().join("loop").exists());
        let mut devices =
            bound.filter_map(|device| Self::open(Path::new("/dev").join(device.file_name())).ok());
        Ok(devices.find(|device| device.is_backed_by(&file)))
    }

    fn is_backed_by(&self, file: &fs::Metadata) -> bool {
        // SAFETY: `loop_info64` is plain data, for which all zeroes are valid.
        let mut info: loop_info64 = unsafe { std::mem::zeroed() };
        // SAFETY: LOOP_GET_STATUS64 fills a `loop_info64`.
        let status = unsafe { ioctl(&self.device, LOOP_GET_STATUS64, &raw mut info) };
        status.is_ok() && info.lo_device == file.dev() && info.lo_inode == file.ino()
    }

    fn open(path: PathBuf) -> Result<Self> {
        let device = File::options().read(true).write(true).open(&path);
        Ok(Self { device: device.with_context(|| format!("open {}", path.display()))?, path })
    }

    fn attach(file: &File) -> Result<Self> {
        let control = File::open("/dev/loop-control").context("open /dev/loop-control")?;
        // SAFETY: `loop_config` is plain data, for which all zeroes are valid.
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        config.fd = file.as_raw_fd().cast_unsigned();
        config.block_size = 4096;
        config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
        let mut tries = 0;
        loop {
            // SAFETY: LOOP_CTL_GET_FREE ignores its argument.
            let number = unsafe { ioctl(&control, LOOP_CTL_GET_FREE, null_mut::<()>()) }?;
            let free = Self::open(format!("/dev/loop{number}").into())?;
            // SAFETY: LOOP_CONFIGURE reads a `loop_config`.
            match unsafe { ioctl(&free.device, LOOP_CONFIGURE, &raw mut config) } {
                Ok(_) => return Ok(free),
                // Another process took the device first.
                Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy && tries < 100 => tries += 1,
                Err(error) => return Err(error).context("attach a loop device"),
            }
        }
    }
}
