//! An asynchronous client that posts to the URLs that users give. It passes the address guard, follows no
//! redirect, and reads no response body.

use std::sync::Arc;

use anyhow::Result;
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Proxy};
use tokio::sync::OnceCell;
use url::Url;

use crate::address_guard::{AddressGuard, NoRoute, Route};
use crate::guarded_http::{Resolver, root_cause};

/// Each client is made at its first use, because that loads the host's certificates.
pub struct GuardedPoster {
    guard: AddressGuard,
    direct: OnceCell<Client>,
    through_proxy: OnceCell<Client>,
}

impl GuardedPoster {
    pub fn new(guard: AddressGuard) -> Self {
        Self { guard, direct: OnceCell::new(), through_proxy: OnceCell::new() }
    }

    fn builder(&self) -> ClientBuilder {
        Client::builder()
            .user_agent(concat!("berm/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .no_proxy()
            .dns_resolver(Arc::new(Resolver(self.guard.clone())))
    }

    /// Returns the response's status. An error has only its root cause, which holds no URL and so no token.
    pub async fn post(&self, url: &Url, headers: &[(&str, &str)], body: String) -> Result<u16> {
        let client = match route(&self.guard, url).await? {
            Route::Direct(_) => self.direct.get_or_try_init(async || self.builder().build()).await?,
            Route::Proxy(proxy) => {
                self.through_proxy
                    .get_or_try_init(async || self.builder().proxy(Proxy::all(proxy)?).build())
                    .await?
            }
        };
        let mut request = client.post(url.clone()).body(body);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let response = request.send().await.map_err(root_cause)?;
        Ok(response.status().as_u16())
    }
}

pub async fn route(guard: &AddressGuard, url: &Url) -> Result<Route, NoRoute> {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let found = tokio::net::lookup_host((host, 0)).await.into_iter().flatten();
    guard.choose(found.map(|address| address.ip()).collect())
}
