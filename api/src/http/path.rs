//! The parameters in a request's path.

use axum::extract::MatchedPath;
use axum::http::request::Parts;

/// Returns the route's path parameter at `position`, counted from 0 and percent-decoded once. A wildcard
/// takes the rest of the path.
pub fn parameter(parts: &Parts, position: usize) -> Vec<u8> {
    let route = parts.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let mut parameters = route.split('/').enumerate().filter(|(_, segment)| segment.starts_with('{'));
    let Some((index, name)) = parameters.nth(position) else { return Vec::new() };
    let path = parts.uri.path();
    let is_wildcard = name.starts_with("{*");
    let encoded =
        if is_wildcard { path.splitn(index + 1, '/').nth(index) } else { path.split('/').nth(index) };
    percent_encoding::percent_decode_str(encoded.unwrap_or_default()).collect()
}

pub fn text_parameter(parts: &Parts, position: usize) -> String {
    String::from_utf8_lossy(&parameter(parts, position)).replace('\0', "\u{fffd}")
}
