//! Serves the console's static files, which need no token. The console itself is an ordinary API client.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::response::Redirect;
use axum::routing::get;

use crate::state::Api;

/// The Content-Security-Policy: load only from this origin, and never turn a string into markup. xterm.js needs
/// inline styles.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Embeds a file that `build.rs` has made.
macro_rules! bundled {
    ($name:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/bundle/", $name))
    };
}

pub fn routes() -> Router<Api> {
    let files = [
        ("/console", "text/html; charset=utf-8", include_str!("../console/index.html")),
        ("/console/icon.svg", "image/svg+xml", include_str!("../console/icon.svg")),
        ("/console/main.css", "text/css", bundled!("main.css")),
        ("/console/main.js", "text/javascript", bundled!("main.js")),
        ("/console/licenses.txt", "text/plain; charset=utf-8", bundled!("licenses.txt")),
    ];
    let to_page = get(Redirect::temporary("/console"));
    let mut router = Router::new().route("/", to_page.clone()).route("/console/", to_page);
    for (path, media_type, content) in files {
        let headers = [
            (CONTENT_TYPE, media_type),
            (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get((headers, content)));
    }
    router
}
