//! A real project to work on.

use std::path::Path;

use crate::bash;

/// Fills a new folder with the sources of berm's dependencies, as Cargo has unpacked them: over
/// 5,000 files. Reserved names, ignore rules and empty folders are left out, and modes are Git's.
pub fn real_project(folder: &Path) {
    std::fs::create_dir(folder).unwrap();
    let script = r#"
        cargo metadata --locked --offline --format-version 1 --filter-platform x86_64-unknown-linux-gnu --manifest-path "$MANIFEST" |
            jq -r '.packages[] | select(.source and (.name | test("^(gix|tokio|sqlx|ignore|rustix|libc|regex|futures|axum|hyper|rustls|serde|tracing|apalis|utoipa|clap|tower|icu)"))) | .manifest_path' |
            while read -r manifest; do cp -r "$(dirname "$manifest")" .; done
        find . \( -name '.git*' -o -name '.env*' -o -name dist -o -name .cache -o -name node_modules \) -prune -exec rm -r {} +
        find . -type d -empty -delete
        chmod -R u=rwX,go=rX ."#;
    bash(folder, &format!("MANIFEST='{}/Cargo.toml'{script}", env!("CARGO_MANIFEST_DIR")));
}
