//! The object store. Everything in it is compressed and encrypted, except for `store.json`. A write that
//! returned is on stable storage.

mod backend;
pub mod images;
mod key;
pub mod manifest;
mod marker;
mod objects;
mod plain_objects;
mod segments;
mod store;

pub use self::backend::Backend;
pub use self::key::StoreKey;
pub use self::marker::Marker;
pub use self::objects::{Object, Upload};
pub use self::segments::Writer;
pub use self::store::{Catalog, DataLost, ListedObject, RepackedPack, Store};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
