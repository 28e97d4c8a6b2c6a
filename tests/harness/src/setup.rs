//! What a cluster is to start with.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::template::DefaultImage;
use crate::{Cluster, slowness};

pub struct Setup {
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) workers: usize,
    pub(crate) default_image: DefaultImage,
    pub(crate) expected: Vec<&'static str>,
    pub(crate) resolver: Option<PathBuf>,
    pub(crate) taps_postgres: bool,
    pub(crate) release: Option<PathBuf>,
}

impl Setup {
    pub fn new(driver: &str) -> Self {
        let setup = Self {
            settings: BTreeMap::new(),
            workers: 1,
            default_image: DefaultImage::Debian,
            expected: Vec::new(),
            resolver: None,
            taps_postgres: false,
            release: None,
        };
        setup
            .driver(driver)
            .set("LISTEN", "127.0.0.1:0")
            .set("BOOT_SECONDS", 90 * slowness())
            .set("WAIT_SECONDS", 120 * slowness())
            .set("DRAIN_SECONDS", 10)
            .set("SPARE_GUESTS", 0)
            .lease(15)
    }

    pub fn containers() -> Self {
        Self::new("container")
    }

    /// Sets the workers' driver, and the isolation that goes with it.
    pub fn driver(self, driver: &str) -> Self {
        let isolation = if driver == "container" { "container" } else { "microvm" };
        self.set("DRIVER", driver).set("ISOLATION", isolation)
    }

    /// Sets `BERM_<name>` for all roles.
    pub fn set(self, name: &str, value: impl ToString) -> Self {
        self.variable(&format!("BERM_{name}"), value)
    }

    pub fn variable(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// Sandboxes get only Bash, Git and a few tools. Copying the real default image into a bucket, and
    /// reading it back, takes half a minute.
    pub fn with_small_image(self) -> Self {
        Self { default_image: DefaultImage::Small, ..self }
    }

    /// Workers and APIs use the `resolv.conf` in this folder.
    pub(crate) fn resolving_by(self, folder: &Path) -> Self {
        Self { resolver: Some(folder.into()), ..self }
    }

    /// Every role reaches Postgres through [`crate::Database::tap`].
    pub fn tapping_postgres(self) -> Self {
        Self { taps_postgres: true, ..self }
    }

    /// Begins with what a release has stored, in a folder that `tests/formats/record-release` made.
    pub fn upgraded_from(self, release: PathBuf) -> Self {
        Self { release: Some(release), ..self }
    }

    pub fn lease(self, seconds: u32) -> Self {
        self.set("LEASE_SECONDS", seconds * slowness().min(4))
    }

    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Warnings and errors in a log fail the test, unless they hold one of these.
    pub fn expecting(mut self, complaints: &[&'static str]) -> Self {
        self.expected.extend(complaints);
        self
    }

    pub fn start(self) -> Cluster {
        Cluster::open(self)
    }
}
