//! Turns the image that a `FROM` or a `COPY --from` names into a layer.

use anyhow::{Context, Result};
use berm_builds::effects::ImageState;
use berm_core::engine::images::{self, ResolvedImage};
use berm_core::engine::layers::{self, Layer};
use berm_core::workflows::image_jobs::ImageJob;
use berm_images::{ImageFile, Reference};
use berm_types::builds::Registry;
use berm_types::failure::Failure;
use berm_types::id::JobId;
use berm_types::images::ImageConfig;

use super::steps::{Change, Start, Steps};
use super::{Image, failure};
use crate::image_files;
use crate::state::Api;

pub struct Bases<'a> {
    pub api: &'a Api,
    pub job: &'a ImageJob,
    pub registries: &'a [Registry],
}

impl Bases<'_> {
    pub(super) async fn empty(&self, steps: &mut Steps<'_>) -> Result<Image> {
        let store = async { Ok(image_files::make_and_store(self.api, |_| ImageFile::empty()).await?.digest) };
        Ok(image(first_layer(steps, "scratch", store).await?, ImageConfig::default()))
    }

    /// One of berm's images comes before a registry's image of the same name.
    pub(super) async fn named(&self, steps: &mut Steps<'_>, name: &str) -> Result<Image> {
        let mut db = self.api.pool.acquire().await?;
        let found = images::resolve_with_implied_tag(&mut db, &self.job.account, name).await?;
        if let Some(ResolvedImage { built: Some(built), config, .. }) = found {
            let layer = layers::take_into_use(&mut db, &built.layer).await?;
            return Ok(image(layer.context("a built image's layer is gone")?, config));
        }
        drop(db);
        match found {
            Some(ResolvedImage { digest, config, .. }) => {
                Ok(image(first_layer(steps, &digest, async { Ok(digest.clone()) }).await?, config))
            }
            None => self.pulled(steps, name).await.map_err(as_build_failure),
        }
    }

    /// The registry is asked at each build which image the tag names. Only the download is cached.
    async fn pulled(&self, steps: &mut Steps<'_>, name: &str) -> Result<Image> {
        let reference: Reference = name.parse().map_err(failure)?;
        let registry = self.registries.iter().find(|registry| reference.is_at(&registry.host));
        let login = registry.and_then(|registry| registry.username.clone().zip(registry.password.clone()));
        let plain_http = registry.is_some_and(|registry| registry.plain_http == Some(true));
        let remote = image_files::find_remote(self.api, self.job, reference, login, plain_http).await?;
        let (id, config) = (remote.id.clone(), remote.config.clone());
        let limit = self.api.settings.images;
        let download = async {
            Ok(image_files::make_and_store(self.api, move |interrupt| remote.download(limit, interrupt))
                .await?
                .digest)
        };
        Ok(image(first_layer(steps, &id, download).await?, config))
    }
}

/// Drops the first words of a failed pull, which a build's own message replaces.
fn as_build_failure(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<Failure>() {
        Ok(pull) => {
            Failure { message: pull.message.trim_start_matches(image_files::REFUSAL_START).into(), ..pull }
                .into()
        }
        Err(other) => other,
    }
}

/// `store_image` is awaited only if the layer is not cached. It returns the image's digest.
async fn first_layer(
    steps: &mut Steps<'_>,
    image_id: &str,
    store_image: impl Future<Output = Result<String>>,
) -> Result<Layer> {
    let change = Change::first(image_id, steps.resources.disk_mib)?;
    match steps.reuse_first(&change.key).await? {
        Some(layer) => Ok(layer),
        None => steps.run(Start::Image(&store_image.await?), &JobId::random(), change).await,
    }
}

fn image(layer: Layer, config: ImageConfig) -> Image {
    Image { state: ImageState::new(layer.variables.0.clone(), config), layer }
}
