//! Puts what a release has stored in the place of a new cluster's own data.

use std::fs;
use std::path::Path;

use crate::{Cluster, bash};

/// The recording leaves out the release's default image for its size, so today's stands in for it.
pub fn restore(release: &Path, cluster: &Cluster) {
    let todays = cluster.database.sql("SELECT format('%L, %s', digest, bytes) FROM images").remove(0);
    let digest = cluster.database.sql("SELECT digest FROM images").remove(0);
    // The release stored its images in plain.
    cluster.download_image(&digest, &cluster.folder().join(format!("store/images/{digest}.erofs")));
    cluster.database.sql("DROP SCHEMA public, apalis CASCADE");
    cluster.database.sql(&fs::read_to_string(release.join("database.sql")).unwrap());
    cluster.database.sql(&format!(
        "CREATE TEMPORARY TABLE todays (digest, bytes) AS VALUES ({todays});
         INSERT INTO images (digest, bytes) SELECT digest, bytes FROM todays;
         UPDATE sandboxes SET image_digest = (SELECT digest FROM todays) WHERE image_name = 'default' AND deleted_at IS NULL;
         UPDATE image_names SET digest = (SELECT digest FROM todays) WHERE name = 'default';
         DELETE FROM images WHERE digest NOT IN (SELECT digest FROM image_names)"
    ));
    bash(
        cluster.folder(),
        &format!("cp -r --remove-destination {release:?}/store .; install -m 600 {release:?}/master.key ."),
    );

    // However old the recording gets, no job has waited too long.
    cluster.database.sql("UPDATE jobs SET created_at = now() WHERE finished_at IS NULL");
}
