use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::store::testing::{MemoryCatalog, store_in};

/// Two levels of pages, and a last chunk that is short.
const VOLUME_BYTES: u64 = (FANOUT + 3) * CHUNK_BYTES + 4096;

struct Fixture {
    folder: tempfile::TempDir,
    catalog: Arc<MemoryCatalog>,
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
        let catalog = Arc::new(MemoryCatalog::default());
        Self { store: store_in(folder.path(), catalog.clone()), folder, catalog, account, volume }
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

    fn file(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    /// Rewrites all that the manifests need, and deletes every other object.
    async fn repack_for(&self, manifests: impl Iterator<Item = &str>) {
        let mut walk = Walk::new(self.account_store(), Depth::Pages);
        for manifest in manifests {
            walk.visit(manifest).await.unwrap();
        }
        let mut kept = Vec::new();
        for (path, needed) in walk.into_needed().await.unwrap() {
            kept.push(match needed {
                Needed::Manifest { name } => self.account_store().seal_manifest(&name).await.unwrap().path,
                Needed::Pack(live) => {
                    let (object, location) = self.account_store().repack(&live).await.unwrap();
                    assert!(object.bytes <= live.bytes() + 8);
                    self.catalog.repacked.lock().unwrap().insert(path, location);
                    object.path
                }
            });
        }
        for object in self.account_store().list().await.unwrap() {
            if !kept.contains(&object.path) {
                self.store.delete_listed(&object).await.unwrap();
            }
        }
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
    fn every_checkpoint_of_a_history_restores_to_what_was_saved_also_after_repacks(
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
                if saved.len() > 2 {
                    saved.remove(0);
                    fixture.repack_for(saved.iter().map(|(stored, _)| &*stored.manifest)).await;
                }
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
    assert_eq!((&same.manifest, same.new_objects.len()), (&first.manifest, 0));

    fixture.write(5 << 20, 1, 3);
    let second = fixture.save(Some(&first), &all).await;
    let stored = second.new_bytes();
    assert!((CHUNK_BYTES..CHUNK_BYTES + 20_000).contains(&(stored as u64)), "{stored}");
}

#[tokio::test]
async fn damage_in_the_store_is_an_error_that_names_it() {
    let fixture = Fixture::new(VOLUME_BYTES);
    let stored = fixture.save(None, &[fixture.write(0, 1 << 20, 1), fixture.write(2 << 20, 1, 1)]).await;
    let error = async || format!("{:#}", fixture.restored_hash(&stored.manifest).await.unwrap_err());
    let [pack, manifest] = [0, 1].map(|index| fixture.file(&stored.new_objects[index].path));

    let mut bytes = fs::read(&pack).unwrap();
    bytes[1000] ^= 1;
    fs::write(&pack, &bytes).unwrap();
    assert!(error().await.contains("is damaged"));
    fs::write(&pack, &bytes[..500]).unwrap();
    assert!(error().await.contains(pack.file_name().unwrap().to_str().unwrap()));
    fs::remove_file(&pack).unwrap();
    assert!(error().await.contains("cannot be read"));
    fs::write(manifest, "{}").unwrap();
    assert!(error().await.contains("manifest"));
}

#[tokio::test]
async fn a_newer_format_is_refused_by_its_version() {
    let fixture = Fixture::new(0);
    let json = br#"{"version": 2, "volumes": "anything"}"#;
    let name = blake3::hash(json).to_string();
    fixture.account_store().write_manifest(&name, json.into()).await.unwrap();
    assert!(fixture.restored_hash(&name).await.unwrap_err().to_string().contains("needs a newer berm"));
}

#[tokio::test]
async fn a_checkpoint_stored_in_format_1_opens_takes_changes_and_can_be_sealed() {
    let fixture = Fixture::new(16 * 1024 * 1024 + 397_312);
    fixture.volume.write_all_at(b"first", 0).unwrap();
    fixture.volume.write_all_at(b"last", fixture.volume.metadata().unwrap().len() - 4).unwrap();
    let mut copy = std::process::Command::new("cp");
    copy.args(["-r", "../../tests/formats/store-v1/accounts"]).arg(fixture.folder.path());
    assert!(copy.status().unwrap().success());
    let manifest = "f4d53737de6b46c6b4ec3d0e2f5b61fcc15c50d3036182ba63871319f3717e08";
    let original = hash(&fixture.volume);
    assert_eq!(fixture.restored_hash(manifest).await.unwrap(), original);

    let parent = StoredVolume::existing(manifest.into());
    let changed = fixture.save(Some(&parent), &[fixture.write(1 << 20, 10, 1)]).await;
    fixture.repack_for([manifest, &changed.manifest].into_iter()).await;
    assert_eq!(fixture.restored_hash(manifest).await.unwrap(), original);
    assert_eq!(fixture.restored_hash(&changed.manifest).await.unwrap(), hash(&fixture.volume));
    for object in fixture.account_store().list().await.unwrap() {
        let stored = fs::read(fixture.file(&object.path)).unwrap();
        assert!(!stored.windows(5).any(|text| text == b"first" || text == b"volum"), "{}", object.path);
    }
}
