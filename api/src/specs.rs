//! Builds the spec of a new sandbox.

use berm_core::engine::sandboxes::{Profile, Spec};
use berm_core::engine::{images, workers};
use berm_types::failure::{Code, Failure};
use berm_types::images::ImageName;
use berm_types::sandboxes::Resources;
use sqlx::PgConnection;

use crate::http::check;
use crate::http::reply::Result;
use crate::state::Api;

/// Resolves the image and the isolation. Fails if the sandbox needs more memory than the largest worker has.
pub async fn choose(
    api: &Api,
    db: &mut PgConnection,
    profile: Profile,
    image: Option<&str>,
    resources: Resources,
) -> Result<Spec> {
    let image_name = image.unwrap_or(ImageName::DEFAULT).to_owned();
    let image_digest = images::resolve(db, &image_name).await?.ok_or_else(|| match &*image_name {
        ImageName::DEFAULT => Failure::new(
            Code::ExecutionUnavailable,
            "There is no default image yet. The operator makes it with `berm image build`.",
        ),
        _ => Failure::invalid(format!("`image` names no image: there is none called `{image_name}`.")),
    })?;
    let isolation = match api.settings.isolation {
        Some(isolation) => isolation,
        None => workers::default_isolation(db).await?,
    };
    if let Some(largest) = workers::largest_mib(db, isolation).await? {
        let rule = format!("is {}, and the largest worker has {largest}", resources.memory_mib);
        check::require(resources.memory_mib <= largest, "resources.memoryMiB", rule)?;
    }
    Ok(Spec {
        project_id: None,
        app_id: None,
        template_digest: None,
        profile,
        isolation,
        image_name,
        image_digest,
        resources,
    })
}
