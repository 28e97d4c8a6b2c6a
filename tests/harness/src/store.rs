//! Opens the objects in a cluster's store with the keys in its database.

use std::fs;
use std::path::Path;
use std::time::Duration;

use berm_core::db::{self, catalog, master_key};
use berm_storage::{Backend, Store, images};

use crate::database::RUNTIME;
use crate::{Cluster, bash};

const PACK_MAGIC: &[u8] = b"bermpk2\n";

/// Splits what follows a pack's magic, or any other object, at its length prefixes.
fn frames_of(mut stored: &[u8]) -> Vec<&[u8]> {
    let mut frames = Vec::new();
    while let Some((length, rest)) = stored.split_first_chunk() {
        let (frame, rest) = rest.split_at(u32::from_be_bytes(*length) as usize);
        frames.push(frame);
        stored = rest;
    }
    frames
}

impl Cluster {
    fn with_store<T>(&self, work: impl AsyncFnOnce(&Store) -> T) -> T {
        RUNTIME.block_on(async {
            let pool = db::connect(&self.database.url(), Duration::from_secs(600)).await.unwrap();
            let root_key = master_key::open_root_key(&self.folder().join("master.key"), &pool).await.unwrap();
            let backend = Backend::from_url(&format!("file://{}/store", self.folder().display())).unwrap();
            let result = work(&catalog::open_store(backend, &pool, &root_key).await.unwrap()).await;
            pool.close().await;
            result
        })
    }

    pub fn download_image(&self, digest: &str, file: &Path) {
        self.with_store(async |store| images::download(store, digest, file).await.unwrap());
    }

    /// Whether any pack, or any part of a Run's output or patch, holds `value` once it is decrypted.
    pub fn store_holds(&self, value: &str) -> bool {
        let accounts = self.database.sql("SELECT id FROM accounts");
        let keys = self.with_store(async |store| {
            let mut keys = Vec::new();
            for account in accounts {
                keys.push(store.key(Some(&account.parse().unwrap())).await.unwrap());
            }
            keys
        });
        let open = |context: &str, frame: &[u8]| {
            keys.iter().find_map(|key| key.open(context.as_bytes(), frame)).unwrap()
        };
        let holds_value = |compressed: &[u8]| {
            String::from_utf8_lossy(&zstd::decode_all(compressed).unwrap()).contains(value)
        };

        let store = self.folder().join("store");
        // A name with `#` is that of an upload under way.
        let paths =
            bash(&store, r"find * -type f \( -path 'accounts/*/packs/*' -o -path 'runs/*' \) ! -name '*#*'");
        paths.lines().any(|path| {
            let stored = fs::read(store.join(path)).unwrap();
            match stored.strip_prefix(PACK_MAGIC) {
                Some(blobs) => frames_of(blobs).iter().any(|frame| holds_value(&open("blob", frame))),
                None => (frames_of(&stored).iter().enumerate())
                    .any(|(number, frame)| holds_value(&open(&format!("{path} {number}"), frame)[1..])),
            }
        })
    }
}
