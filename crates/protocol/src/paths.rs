//! Which paths in a working folder the API serves. The API applies these rules to the path that a client
//! names, and the agent applies them again to the path that it resolves to.

use crate::files::{RefusalKind, Refused};

const MAX_PATH_BYTES: usize = 4000;
const MAX_NAME_BYTES: usize = 255;
/// The folder of an App that holds the guide for agents. The API refuses writes to it.
pub const READ_ONLY_DIR: &str = ".agents/skills/judt-apps";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Names that hold an App's runtime, dependencies, credentials or Git's own files.
pub fn is_reserved(name: &[u8]) -> bool {
    matches!(name, b".celld" | b".dev.vars" | b".env" | b"node_modules" | b"dist" | b".cache")
        // Git refuses to commit this name, whether in uppercase or lowercase.
        || name.eq_ignore_ascii_case(b".git")
        || name.starts_with(b".env.")
        || name.starts_with(b".dev.vars.")
}

/// The names in a path, without empty segments and `.`.
pub fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|segment| !matches!(*segment, b"" | b"."))
}

/// A path as text. A byte that is not UTF-8 shows as U+FFFD and its two hex digits, so that different
/// names stay distinct.
pub fn to_display_string(path: &[u8]) -> String {
    let mut text = String::with_capacity(path.len());
    for chunk in path.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\u{fffd}{byte:02X}")));
    }
    text
}

/// Refuses a path that is malformed, too long, or could lead out of the working folder.
pub fn validate(path: &[u8]) -> Result<(), Refused> {
    let any_segment = |test: fn(&[u8]) -> bool| path.split(|byte| *byte == b'/').any(test);
    let fault = if path.starts_with(b"/") {
        "begins with `/`; paths are relative to the working folder"
    } else if any_segment(<[u8]>::is_empty) {
        "has an empty segment"
    } else if any_segment(|segment| segment == b"..") {
        "has a `..` segment"
    } else if path.contains(&0) {
        "holds NUL"
    } else if path.len() > MAX_PATH_BYTES || any_segment(|segment| segment.len() > MAX_NAME_BYTES) {
        "is over 4,000 bytes, or has a name over 255"
    } else {
        return Ok(());
    };
    Err(RefusalKind::InvalidPath.because(format!("The path {fault}.")))
}

/// Refuses reserved names, and writes to [`READ_ONLY_DIR`]. These rules apply only to Apps.
pub fn check_reserved(path: &[u8], access: Access) -> Result<(), Refused> {
    if let Some(name) = segments(path).find(|name| is_reserved(name)) {
        let name = String::from_utf8_lossy(name);
        return Err(RefusalKind::ReservedPath
            .because(format!("`{name}` is a reserved name. Use a command to reach it.")));
    }
    if access == Access::Write && segments(path).take(3).eq(segments(READ_ONLY_DIR.as_bytes())) {
        return Err(RefusalKind::ReservedPath.because(format!("`{READ_ONLY_DIR}` is read-only.")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_path_of_good_form_stays_below_its_folder(path in "[a./\0]{0,8}") {
            let stays = Path::new(&path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            prop_assert!(validate(path.as_bytes()).is_err() || (stays && !path.contains('\0')));
        }

        #[test]
        fn two_dots_inside_a_name_are_fine(path in r"([a-z]\.\.[a-z]?/){0,3}\.\.[a-z.]") {
            prop_assert_eq!(validate(path.as_bytes()), Ok(()));
        }

        #[test]
        fn a_reserved_name_counts_in_any_segment_and_only_whole(
            before in r"([a-z.]/){0,3}", name in r"\.env(\.[a-z]*)?|\.git|dist|node_modules", after in r"(/[a-z]){0,2}",
        ) {
            let allowed = |path: String| check_reserved(path.as_bytes(), Access::Read).is_ok();
            let (whole, part) = (format!("{before}{name}{after}"), format!("{before}x{name}{after}"));
            prop_assert!(!allowed(whole) && allowed(part));
        }
    }
}
