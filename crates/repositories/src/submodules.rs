//! Finds the submodules of a commit, and where to fetch them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gix::index::entry::Mode;
use gix::{ObjectId, Repository};
use url::Url;

pub struct Submodule {
    pub name: String,
    pub path: PathBuf,
    pub url: Url,
    pub commit: ObjectId,
}

/// Leaves out a submodule that `.gitmodules` does not list, or marks with `update = none`, as Git does.
pub fn list(repository: &Repository, index: &gix::index::File, parent: &Url) -> Result<Vec<Submodule>> {
    let Some(entry) = index.entry_by_path(".gitmodules".into()) else { return Ok(Vec::new()) };
    let content = repository.find_blob(entry.id)?.take_data();
    let modules = gix::config::File::from_bytes_no_includes(
        &content,
        gix::config::file::Metadata::api(),
        Default::default(),
    );
    let modules = modules.ok().context("`.gitmodules` is not valid")?;

    let mut submodules = Vec::new();
    for section in modules.sections_by_name("submodule").into_iter().flatten() {
        let value = |key| section.value(key).map(|value| value.to_string());
        let (Some(name), Some(path), Some(url)) =
            (section.header().subsection_name(), value("path"), value("url"))
        else {
            continue;
        };
        let entry =
            index.entry_by_path(path.trim_end_matches('/').into()).filter(|entry| entry.mode == Mode::COMMIT);
        if let Some(entry) = entry.filter(|_| value("update").as_deref() != Some("none")) {
            submodules.push(Submodule {
                name: name.to_string(),
                path: OsStr::from_bytes(entry.path(index)).into(),
                url: https_url(parent, &url).with_context(|| format!("the submodule {path}"))?,
                commit: entry.id,
            });
        }
    }
    Ok(submodules)
}

/// Resolves a relative URL, and turns one for SSH or another of Git's protocols into HTTPS on the same host.
fn https_url(parent: &Url, given: &str) -> Result<Url> {
    let url = if given.starts_with("./") || given.starts_with("../") {
        Url::parse(&format!("{}/", parent.as_str().trim_end_matches('/')))
            .and_then(|folder| folder.join(given))
    } else if given.contains("://") {
        Url::parse(given)
    } else {
        Url::parse(&format!("ssh://{}", given.replacen(':', "/", 1)))
    };
    let url = url
        .ok()
        .filter(|url| url.host_str().is_some_and(|host| !host.is_empty()))
        .context("its URL is not valid")?;
    ensure!(matches!(url.scheme(), "https" | "http" | "ssh" | "git"), "its URL is not for HTTPS or SSH");
    let port = match url.scheme() {
        "https" => url.port(),
        _ if url.host_str() == parent.host_str() => parent.port(),
        _ => None,
    };
    let mut https = Url::parse(&format!("https://{}{}", url.host_str().unwrap_or_default(), url.path()))?;
    https.set_port(port).ok();
    Ok(https)
}

#[test]
fn every_spelling_of_a_url_becomes_https() {
    let parent = Url::parse("https://git.example:8443/team/app.git").unwrap();
    let cases = [
        ("../lib.git", "https://git.example:8443/team/lib.git"),
        ("git@git.example:team/lib.git", "https://git.example:8443/team/lib.git"),
        ("ssh://git@other.example:22/lib", "https://other.example/lib"),
        ("https://me:secret@other.example/lib", "https://other.example/lib"),
    ];
    for (given, expected) in cases {
        assert_eq!(https_url(&parent, given).unwrap().as_str(), expected);
    }
    assert!(https_url(&parent, "file:///etc").is_err() && https_url(&parent, "/etc").is_err());
}
