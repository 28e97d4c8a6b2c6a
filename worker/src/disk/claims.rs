//! Who may make or change a file of the cache.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, Weak};

use tokio::sync::Mutex;

/// It is locked while its file is opened, made or changed.
pub type Claim = Arc<Mutex<Use>>;

#[derive(Default, PartialEq)]
pub enum Use {
    #[default]
    OnlyByMaker,
    /// Others may have it open, so it never changes again.
    Lent,
}

/// A claim is forgotten once nobody holds it. The file's maker is gone by then.
#[derive(Default)]
pub struct Claims(std::sync::Mutex<HashMap<PathBuf, Weak<Mutex<Use>>>>);

impl Claims {
    pub fn on(&self, path: &Path) -> Claim {
        let mut claims = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let claim = claims.get(path).and_then(Weak::upgrade).unwrap_or_default();
        claims.retain(|_, claim| claim.strong_count() > 0);
        claims.insert(path.into(), Arc::downgrade(&claim));
        claim
    }
}
