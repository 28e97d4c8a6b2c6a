//! Serves the console's static files, which need no token. The console itself is an ordinary API client.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::response::Redirect;
use axum::routing::get;

use crate::state::Api;

/// The Content-Security-Policy: load only from this origin, and never turn a string into markup.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Embeds files as an array of (URL path, media type, content).
macro_rules! files {
    ($($media_type:literal: $($name:literal)+;)+) => {
        [$($((concat!("/console/", $name), $media_type, include_str!(concat!("../console/", $name))),)+)+]
    };
}

pub fn routes() -> Router<Api> {
    let page = ("/console", "text/html; charset=utf-8", include_str!("../console/index.html"));
    let files = files! {
        "text/css": "style.css";
        "image/svg+xml": "icon.svg";
        "text/javascript": "main.js" "api.js" "dom.js" "widgets.js" "live.js" "chart.js" "tree.js"
            "pages/apps.js" "pages/environments.js" "pages/history.js" "pages/jobs.js" "pages/reference.js"
            "pages/runs.js" "pages/workers.js"
            "terminal/keys.js" "terminal/screen.js" "terminal/styles.js" "terminal/view.js";
    };
    let to_page = get(Redirect::temporary("/console"));
    let mut router = Router::new().route("/", to_page.clone()).route("/console/", to_page);
    for (path, media_type, content) in files.into_iter().chain([page]) {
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
