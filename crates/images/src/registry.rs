//! Pulls an image from a registry.

use std::io::{Seek, Write};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, linux_amd64_resolver};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use tempfile::NamedTempFile;

use crate::layers::Configuration;
use crate::{JSON_LIMIT, Limit, erofs};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Source {
    /// The image's name, in the form that `docker pull` takes.
    pub reference: String,
    /// A user's name and password.
    pub login: Option<(String, String)>,
    /// Whether to use HTTP without TLS. A registry on loopback is always reached without TLS.
    pub plain_http: bool,
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

pub async fn pull(source: Source, limit: Limit) -> Result<NamedTempFile> {
    let text = source.reference.trim();
    let reference: Reference =
        text.parse().map_err(|error| anyhow!("`{text}` is no image reference: {error}"))?;
    let use_http = source.plain_http || is_loopback(reference.registry());
    let client = Client::try_from(ClientConfig {
        protocol: if use_http { ClientProtocol::Http } else { ClientProtocol::Https },
        platform_resolver: Some(Box::new(linux_amd64_resolver)),
        connect_timeout: Some(IDLE_TIMEOUT),
        read_timeout: Some(IDLE_TIMEOUT),
        ..ClientConfig::default()
    })?;
    let login =
        source.login.map_or(RegistryAuth::Anonymous, |(name, password)| RegistryAuth::Basic(name, password));
    let error_context = || format!("cannot pull {reference}");
    let (manifest, _) = client.pull_image_manifest(&reference, &login).await.with_context(error_context)?;
    let open_blob =
        async |digest: &str| client.pull_blob_stream(&reference, digest).await.with_context(error_context);

    let mut parts = open_blob(&manifest.config.digest).await?;
    let mut configuration = Vec::new();
    while let Some(part) = parts.try_next().await.with_context(error_context)? {
        configuration.extend(part);
        ensure!(
            configuration.len() as u64 <= JSON_LIMIT,
            "its configuration is over {} MiB",
            JSON_LIMIT >> 20
        );
    }
    let configuration: Configuration =
        serde_json::from_slice(&configuration).context("it is not a container image")?;
    configuration.check(manifest.layers.len())?;
    let declared_bytes =
        manifest.layers.iter().map(|layer| layer.size.unsigned_abs()).fold(0, u64::saturating_add);
    limit.check(declared_bytes)?;

    let mut layers = Vec::new();
    let mut downloaded_bytes = 0;
    for layer in &manifest.layers {
        let mut parts = open_blob(&layer.digest).await?;
        let mut file = tempfile::tempfile()?;
        while let Some(part) = parts.try_next().await.with_context(error_context)? {
            downloaded_bytes += part.len() as u64;
            limit.check(downloaded_bytes)?;
            file.write_all(&part)?;
        }
        file.rewind()?;
        layers.push(file);
    }
    tokio::task::spawn_blocking(move || {
        let tree = configuration.merge(layers.into_iter().map(Ok), limit)?;
        erofs::write(tree)
    })
    .await?
}
