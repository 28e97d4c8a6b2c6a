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

const SILENCE_LIMIT: Duration = Duration::from_secs(60);

pub struct Source {
    /// As `docker pull` takes it.
    pub reference: String,
    /// A user's name and password.
    pub login: Option<(String, String)>,
    /// Whether to use HTTP without TLS. A registry on loopback is always spoken to that way.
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
    let plain = source.plain_http || is_loopback(reference.registry());
    let client = Client::try_from(ClientConfig {
        protocol: if plain { ClientProtocol::Http } else { ClientProtocol::Https },
        platform_resolver: Some(Box::new(linux_amd64_resolver)),
        connect_timeout: Some(SILENCE_LIMIT),
        read_timeout: Some(SILENCE_LIMIT),
        ..ClientConfig::default()
    })?;
    let login =
        source.login.map_or(RegistryAuth::Anonymous, |(name, password)| RegistryAuth::Basic(name, password));
    let pulling = || format!("cannot pull {reference}");
    let (manifest, _) = client.pull_image_manifest(&reference, &login).await.with_context(pulling)?;
    let blob = async |digest: &str| client.pull_blob_stream(&reference, digest).await.with_context(pulling);
    let (mut parts, mut configuration) = (blob(&manifest.config.digest).await?, Vec::new());
    while let Some(part) = parts.try_next().await.with_context(pulling)? {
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
    limit
        .check(manifest.layers.iter().map(|layer| layer.size.unsigned_abs()).fold(0, u64::saturating_add))?;

    let (mut layers, mut bytes) = (Vec::new(), 0);
    for layer in &manifest.layers {
        let mut parts = blob(&layer.digest).await?;
        let mut file = tempfile::tempfile()?;
        while let Some(part) = parts.try_next().await.with_context(pulling)? {
            bytes += part.len() as u64;
            limit.check(bytes)?;
            file.write_all(&part)?;
        }
        file.rewind()?;
        layers.push(file);
    }
    tokio::task::spawn_blocking(move || erofs::write(configuration.merge(layers.into_iter().map(Ok), limit)?))
        .await?
}
