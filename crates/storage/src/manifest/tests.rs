use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

/// Two levels of pages, and a last chunk that is short.
const VOLUME_BYTES: u64 = (FANOUT + 3) * CHUNK_BYTES + 4096;

struct Fixture {
    folder: tempfile::TempDir,
    store: Store,
    account: AccountId,
    volume: Arc<File>,
}

impl Fixture {
    fn new(bytes: u64) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let volume = Arc::new(tempfile::tempfile().unwrap());
        volume.set_len(bytes).unwrap();
        let account = "acc_000000000000000000000000".parse().unwrap();
        Self { store: Store::in_folder(folder.path()).unwrap(), folder, account, volume }
    }

    fn account_store(&self) -> AccountStore<'_> {
        AccountStore { store: &self.store, account: &self.account }
    }

    /// Seed 0 writes zeroes.
    fn write(&self, offset: u64, length: u64, seed: u64) -> Range<u64> {
        let mut bytes = vec![0; length as usize];
        if seed > 0 {
            StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
        }
        self.volume.write_all_at(&bytes, offset).unwrap();
        offset..offset + length
    }

    async fn save(&self, parent: Option<&StoredVolume>, changed: &[Range<u64>]) -> StoredVolume {
        save(self.account_store(), parent.map(|parent| &*parent.manifest), self.volume.clone(), changed)
            .await
            .unwrap()
    }

    async fn restored_hash(&self, manifest: &str) -> Result<blake3::Hash> {
        let target = Arc::new(tempfile::tempfile()?);
        restore(self.account_store(), manifest, target.clone()).await?;
        Ok(hash(&target))
    }

    fn file(&self, path: object_store::path::Path) -> PathBuf {
        self.folder.path().join(path.as_ref())
    }
}

fn hash(file: &File) -> blake3::Hash {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    blake3::hash(&bytes)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..crate::seeded() })]

    #[test]
    fn every_checkpoint_of_a_history_restores_to_what_was_saved(
        history in prop::collection::vec(prop::collection::vec((0..140u64, 0..300_000u64, 1..400_000u64, 0..3u64), 0..5), 1..5)
    ) {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let fixture = Fixture::new(VOLUME_BYTES);
            let mut saved: Vec<(StoredVolume, blake3::Hash)> = Vec::new();
            for writes in history {
                let changed: Vec<_> = writes.into_iter().map(|(chunk, within, length, seed)| {
                    let offset = (chunk * CHUNK_BYTES + within).min(VOLUME_BYTES - 1);
                    fixture.write(offset, length.min(VOLUME_BYTES - offset), seed)
                }).collect();
                let stored = fixture.save(saved.last().map(|(stored, _)| stored), &changed).await;
                saved.push((stored, hash(&fixture.volume)));
            }
            for (stored, expected) in saved {
                assert_eq!(fixture.restored_hash(&stored.manifest).await.unwrap(), expected);
            }
        });
    }
}

#[tokio::test]
async fn a_checkpoint_stores_only_what_changed() {
    let fixture = Fixture::new(1 << 40);
    let all = [fixture.write(0, 20 << 20, 1), fixture.write(1 << 39, 1 << 20, 2)];
    let first = fixture.save(None, &all).await;

    let same = fixture.save(Some(&first), &all).await;
    assert_eq!((&same.manifest, same.packs.len()), (&first.manifest, 0));

    fixture.write(5 << 20, 1, 3);
    let second = fixture.save(Some(&first), &all).await;
    let stored: i64 = second.packs.iter().map(|(_, size)| size).sum();
    assert!((CHUNK_BYTES..CHUNK_BYTES + 20_000).contains(&(stored as u64)), "{stored}");
}

#[tokio::test]
async fn damage_in_the_store_is_an_error_that_names_it() {
    let fixture = Fixture::new(VOLUME_BYTES);
    let stored = fixture.save(None, &[fixture.write(0, 1 << 20, 1), fixture.write(2 << 20, 1, 1)]).await;
    let error = async || format!("{:#}", fixture.restored_hash(&stored.manifest).await.unwrap_err());
    let pack = fixture.file(crate::pack_path(&fixture.account, &stored.packs[0].0));

    let mut bytes = fs::read(&pack).unwrap();
    bytes[1000] ^= 1;
    fs::write(&pack, &bytes).unwrap();
    assert!(error().await.contains("is damaged"));
    fs::write(&pack, &bytes[..500]).unwrap();
    assert!(error().await.contains(stored.packs[0].0.as_str()));
    fs::remove_file(&pack).unwrap();
    assert!(error().await.contains("cannot be read"));
    fs::write(fixture.file(manifest_path(&fixture.account, &stored.manifest)), "{}").unwrap();
    assert!(error().await.contains("manifest"));
}

#[tokio::test]
async fn a_newer_format_is_refused_by_its_version() {
    let fixture = Fixture::new(0);
    let json = br#"{"version": 2, "volumes": "anything"}"#;
    let name = blake3::hash(json).to_string();
    fixture.store.backend.put(&manifest_path(&fixture.account, &name), json.to_vec().into()).await.unwrap();
    assert!(fixture.restored_hash(&name).await.unwrap_err().to_string().contains("needs a newer berm"));
}

#[tokio::test]
async fn a_checkpoint_stored_in_format_1_opens() {
    let mut fixture = Fixture::new(16 * 1024 * 1024 + 397_312);
    fixture.volume.write_all_at(b"first", 0).unwrap();
    fixture.volume.write_all_at(b"last", fixture.volume.metadata().unwrap().len() - 4).unwrap();
    fixture.store = Store::in_folder("../../tests/formats/store-v1".as_ref()).unwrap();
    let manifest = "f4d53737de6b46c6b4ec3d0e2f5b61fcc15c50d3036182ba63871319f3717e08";
    assert_eq!(fixture.restored_hash(manifest).await.unwrap(), hash(&fixture.volume));
}
