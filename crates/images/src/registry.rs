//! Pulls an image from a registry, by the OCI distribution protocol. The libraries for that protocol make their
//! own HTTP client, so they cannot put redirects and token addresses behind the address guard.
//!
//! All functions block the thread.

use std::io::{self, Read, Seek};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail, ensure};
use berm_net::address_guard::AddressGuard;
use berm_net::guarded_http::{GuardedClient, Schemes};
use berm_net::interrupt::Interruptible;
use berm_types::images::ImageConfig;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use url::Url;

use crate::archive::{Descriptor, Document, INDEX_DEPTH};
use crate::layers::Configuration;
use crate::reference::{Reference, is_digest};
use crate::{ImageFile, JSON_LIMIT, Limit};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Source {
    pub reference: Reference,
    /// A user's name and password.
    pub login: Option<(String, String)>,
    /// Whether to use HTTP without TLS. A registry on loopback is always reached without TLS.
    pub plain_http: bool,
    /// `None` for an operator, who may reach any address.
    pub guard: Option<AddressGuard>,
}

/// An image whose configuration has been read, but not its layers.
pub struct RemoteImage {
    /// The digest of the configuration, which has the digests of the layers. So it identifies the whole image.
    pub id: String,
    pub config: ImageConfig,
    configuration: Configuration,
    layers: Vec<Descriptor>,
    session: Session,
}

impl RemoteImage {
    pub fn find(source: Source) -> Result<Self> {
        let error_context = format!("cannot pull {}", source.reference);
        Session::new(source).and_then(Self::find_in).context(error_context)
    }

    fn find_in(mut session: Session) -> Result<Self> {
        let mut version = session.source.reference.version.clone();
        for _ in 0..INDEX_DEPTH {
            let manifest = session.get_small("manifests", &version)?;
            match serde_json::from_slice(&manifest).ok().context("it is not a container image")? {
                Document::Index { manifests } => {
                    let runnable = manifests.into_iter().find(Descriptor::is_runnable);
                    version = checked_digest(&runnable.context("it has no image for linux/amd64")?)?.into();
                }
                Document::Manifest { config, layers } => {
                    let configuration = session.get_small("blobs", checked_digest(&config)?)?;
                    let configuration: Configuration =
                        serde_json::from_slice(&configuration).ok().context("it is not a container image")?;
                    configuration.check(layers.len())?;
                    return Ok(Self {
                        id: config.digest,
                        config: configuration.image_config()?,
                        configuration,
                        layers,
                        session,
                    });
                }
            }
        }
        bail!("its indexes are over {INDEX_DEPTH} deep")
    }

    pub fn download(mut self, limit: Limit, interrupt: &AtomicBool) -> Result<ImageFile> {
        limit.check(self.layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add))?;
        let error_context = format!("cannot pull {}", self.session.source.reference);
        // Each layer goes to a file first, because a registry drops a connection that is read slowly.
        let download = |layer: &Descriptor| {
            let response = self.session.get("blobs", checked_digest(layer)?)?;
            let mut file = tempfile::tempfile()?;
            io::copy(&mut Interruptible { source: response.take(layer.size), interrupt }, &mut file)?;
            file.rewind()?;
            Ok(Interruptible { source: file, interrupt })
        };
        let tree =
            self.configuration.merge(self.layers.iter().map(download), limit).context(error_context)?;
        ImageFile::write(tree, self.config)
    }
}

/// A digest becomes part of a URL.
fn checked_digest(descriptor: &Descriptor) -> Result<&str> {
    ensure!(is_digest(&descriptor.digest), "its manifest has a digest that is not SHA-256");
    Ok(&descriptor.digest)
}

struct Session {
    source: Source,
    client: GuardedClient,
    /// The URL of the repository.
    url: String,
    authorization: Authorization,
}

enum Authorization {
    Anonymous,
    Login,
    Token(String),
}

impl Session {
    fn new(source: Source) -> Result<Self> {
        let reference = &source.reference;
        let uses_http = source.plain_http || reference.is_on_loopback();
        let (scheme, schemes) =
            if uses_http { ("http", Schemes::HttpAndHttps) } else { ("https", Schemes::HttpsOnly) };
        let url = format!("{scheme}://{}/v2/{}", reference.api_host(), reference.repository);
        Ok(Self {
            client: GuardedClient::new(source.guard.clone(), schemes)?,
            url,
            authorization: Authorization::Anonymous,
            source,
        })
    }

    /// Reads a manifest or a configuration. If `name` is a digest, the content must match it.
    fn get_small(&mut self, kind: &str, name: &str) -> Result<Vec<u8>> {
        let content = read_limited(self.get(kind, name)?)?;
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(&content)));
        ensure!(
            !is_digest(name) || digest.eq_ignore_ascii_case(name),
            "its content does not match its digest"
        );
        Ok(content)
    }

    /// No error quotes the registry's answer, because that could repeat the password.
    fn get(&mut self, kind: &str, name: &str) -> Result<Response> {
        let url = format!("{}/{kind}/{name}", self.url);
        let mut response = self.send(&url)?;
        // A token can also expire during a long pull. The login is not for a server that a redirect led to.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == Url::parse(&url)?.origin()
        {
            self.authorization = self.answer_challenge(&response)?;
            response = self.send(&url)?;
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => bail!("the registry has no such image"),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => bail!(self.refusal(status)),
            status => bail!("the registry answered {status}"),
        }
    }

    fn refusal(&self, status: StatusCode) -> String {
        let advice = match self.source.login {
            Some(_) => "the login is wrong, or may not read the image",
            None => "the image does not exist, or needs a login",
        };
        format!("the registry answered {status}: {advice}")
    }

    fn send(&self, url: &str) -> Result<Response> {
        let request = self.client.request(Method::GET, url).header(ACCEPT, MANIFEST_TYPES);
        self.client.send(match &self.authorization {
            Authorization::Anonymous => request,
            Authorization::Login => self.with_login(request),
            Authorization::Token(token) => request.bearer_auth(token),
        })
    }

    fn with_login(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.source.login {
            Some((name, password)) => request.basic_auth(name, Some(password)),
            None => request,
        }
    }

    fn answer_challenge(&self, response: &Response) -> Result<Authorization> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let header = response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
        let challenges = http_auth::parse_challenges(header.unwrap_or_default()).unwrap_or_default();
        let Some(bearer) =
            challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(Authorization::Login);
        };
        let parameter = |wanted: &str| {
            bearer
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
                .map(|(_, value)| value.to_unescaped())
        };
        let mut url = parameter("realm")
            .and_then(|realm| Url::parse(&realm).ok())
            .context("the registry names no address for tokens")?;
        let scope = format!("repository:{}:pull", self.source.reference.repository);
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &scope);

        let response = self.client.send(self.with_login(self.client.request(Method::GET, url.as_str())));
        let response = response.context("the registry's address for tokens cannot be reached")?;
        ensure!(response.status().is_success(), self.refusal(response.status()));
        let grant = serde_json::from_slice::<Grant>(&read_limited(response)?).ok();
        Ok(Authorization::Token(
            grant
                .and_then(|grant| grant.token.or(grant.access_token))
                .context("the registry gave no token")?,
        ))
    }
}

fn read_limited(response: Response) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    response.take(JSON_LIMIT + 1).read_to_end(&mut content)?;
    ensure!(
        content.len() as u64 <= JSON_LIMIT,
        "its manifest or configuration is over {} MiB",
        JSON_LIMIT >> 20
    );
    Ok(content)
}
