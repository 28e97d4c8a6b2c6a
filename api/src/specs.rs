//! Builds the spec of a new sandbox.

use berm_core::accounts::projects;
use berm_core::engine::sandboxes::{Profile, Spec};
use berm_core::engine::{images, workers};
use berm_types::environments::WantedResources;
use berm_types::failure::{Code, Failure};
use berm_types::id::ProjectId;
use berm_types::images::ImageName;
use berm_types::sandboxes::Resources;
use sqlx::PgConnection;

use crate::http::auth::Caller;
use crate::http::check;
use crate::http::reply::Result;
use crate::state::Api;

/// Like [`choose`], and also fills in the default resources and the Project.
pub async fn choose_for_environment(
    caller: &Caller,
    db: &mut PgConnection,
    project: Option<&ProjectId>,
    image: Option<&str>,
    wanted: WantedResources,
) -> Result<Spec> {
    let own_project = caller.scope().narrowed_to();
    let project_id = match project.or(own_project.as_ref()) {
        Some(project) => Some(projects::get(db, caller.scope(), project).await?.id),
        None => {
            caller.require_account_scope("or for a Project makes Environments")?;
            None
        }
    };
    let defaults = Profile::Environment.default_resources();
    let resources = Resources {
        cpus: wanted.cpus.unwrap_or(defaults.cpus),
        memory_mib: wanted.memory_mib.unwrap_or(defaults.memory_mib),
        disk_mib: wanted.disk_mib.unwrap_or(defaults.disk_mib),
    };
    Ok(Spec { project_id, ..choose(&caller.api, db, Profile::Environment, image, resources).await? })
}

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
