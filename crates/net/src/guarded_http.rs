//! A blocking HTTP client for the URLs that users give. Every request and every redirect passes the address
//! guard.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{Method, Proxy};
use url::Url;

use crate::address_guard::{AddressGuard, NoRoute, Route};

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const REDIRECT_LIMIT: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Schemes {
    HttpsOnly,
    HttpAndHttps,
}

#[derive(Clone)]
pub struct GuardedClient {
    client: Client,
    guard: Option<AddressGuard>,
}

impl GuardedClient {
    /// Without a guard, which is for operators, the client reaches any address, through the host's usual proxy.
    pub fn new(guard: Option<AddressGuard>, schemes: Schemes) -> Result<Self> {
        let mut builder = Client::builder().https_only(schemes == Schemes::HttpsOnly).timeout(IDLE_TIMEOUT);
        builder = builder.user_agent(concat!("berm/", env!("CARGO_PKG_VERSION"))).referer(false);
        if let Some(guard) = &guard {
            let resolver = Arc::new(Resolver(guard.clone()));
            builder =
                builder.proxy(proxy(guard.clone())).redirect(redirects(guard.clone())).dns_resolver(resolver);
        }
        Ok(Self { client: builder.build()?, guard })
    }

    pub fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.client.request(method, url)
    }

    /// An error has only its root cause, which holds no URL and so no token.
    pub fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = request.build().map_err(root_cause)?;
        if let Some(guard) = &self.guard {
            route(guard, request.url())?;
        }
        self.client.execute(request).map_err(root_cause)
    }
}

pub(crate) fn root_cause(error: reqwest::Error) -> anyhow::Error {
    anyhow!(anyhow!(error.without_url()).root_cause().to_string())
}

/// Every URL must be checked, because [`Resolver`] sees neither literal IP addresses nor the hosts of requests
/// that go through the proxy.
fn route(guard: &AddressGuard, url: &Url) -> Result<Route, NoRoute> {
    guard.route(url.host_str().unwrap_or_default())
}

fn redirects(guard: AddressGuard) -> Policy {
    Policy::custom(move |attempt| match route(&guard, attempt.url()) {
        Ok(_) => Policy::limited(REDIRECT_LIMIT).redirect(attempt),
        Err(refusal) => attempt.error(refusal),
    })
}

fn proxy(guard: AddressGuard) -> Proxy {
    Proxy::custom(move |url| {
        guard.proxy.clone().filter(|_| matches!(route(&guard, url), Ok(Route::Proxy(_))))
    })
}

/// Returns only the addresses that the guard allows, so that the client connects to the very addresses that
/// were checked. The proxy's own addresses are always allowed.
pub(crate) struct Resolver(pub AddressGuard);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.0.clone();
        Box::pin(async move {
            let found: Vec<_> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.map(|address| address.ip()).collect();
            let is_proxy = guard.proxy.as_ref().is_some_and(|proxy| proxy.host_str() == Some(name.as_str()));
            let allowed = match (AddressGuard { proxy: None, ..guard }).choose(found.clone()) {
                _ if is_proxy => found,
                Ok(Route::Direct(allowed)) => allowed,
                _ => return Err(NoRoute::Private.into()),
            };
            Ok(Box::new(allowed.into_iter().map(|address| (address, 0u16).into())) as Addrs)
        })
    }
}
