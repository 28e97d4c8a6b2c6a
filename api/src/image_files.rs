//! Makes images from registries and archives on this host, and puts them in the store.

use std::sync::atomic::AtomicBool;

use anyhow::Result;
use berm_core::engine::images::{self, ResolvedImage};
use berm_core::workflows::image_jobs::ImageJob;
use berm_images::{ImageFile, Reference, RemoteImage, Source, TooLarge};
use berm_net::interrupt::run_interruptible;
use berm_types::failure::{Code, Failure};

use crate::state::Api;

pub const CONVERSIONS_AT_ONCE: usize = 8;
pub const REFUSAL_START: &str = "No image was made: ";

pub async fn find_remote(
    api: &Api,
    job: &ImageJob,
    reference: Reference,
    login: Option<(String, String)>,
    plain_http: bool,
) -> Result<RemoteImage> {
    let guard = (!job.work.is_operator).then(|| api.address_guard.clone());
    let source = Source { reference, login, plain_http, guard };
    Ok(run_interruptible(move |_| RemoteImage::find(source)).await.map_err(refusal)?)
}

/// Runs `make` on a blocking thread, and stores its image.
pub async fn make_and_store(
    api: &Api,
    make: impl FnOnce(&AtomicBool) -> Result<ImageFile> + Send + 'static,
) -> Result<ResolvedImage> {
    let _permit = api.image_conversions.acquire().await?;
    let made = run_interruptible(make).await.map_err(refusal)?;
    let digest = images::upload(&api.pool, &api.store, made.file.path()).await?;
    Ok(ResolvedImage::plain(digest, made.config))
}

pub fn refusal(error: anyhow::Error) -> Failure {
    let code = if error.is::<TooLarge>() { Code::PayloadTooLarge } else { Code::ImageRefused };
    Failure::new(code, format!("{REFUSAL_START}{error:#}."))
}
