//! Imports point one way: no crate has a cycle among its modules, and core keeps to its layers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use berm_harness::{bash, source};

/// For each top-level module of a crate, the other top-level modules that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn imports_of(source_folder: &Path) -> Imports {
    let mut imports = Imports::new();
    for file in bash(source_folder, "find * -name '*.rs' ! -name lib.rs ! -name main.rs").lines() {
        let module = file.split(['/', '.']).next().unwrap();
        let text = fs::read_to_string(source_folder.join(file)).unwrap();
        let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        let named = code.split("crate::").skip(1).flat_map(first_names).filter(|name| name != module);
        imports.entry(module.into()).or_default().extend(named);
    }
    imports
}

/// `a::b;` gives `a`, and `{a, b};` gives `a` and `b`.
fn first_names(path: &str) -> Vec<String> {
    let paths = match path.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').collect(),
        None => vec![path],
    };
    let first_name =
        |path: &str| path.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    paths.into_iter().map(first_name).collect()
}

/// Repeatedly removes the modules that import no remaining module. Whatever is left is in a cycle, or
/// imports from a cycle.
fn modules_held_by_cycles(mut imports: Imports) -> Imports {
    loop {
        let remaining = imports.clone();
        imports.retain(|_, named| named.iter().any(|name| remaining.contains_key(name)));
        if imports.len() == remaining.len() {
            return imports;
        }
    }
}

#[test]
fn no_crate_has_a_cycle_among_its_modules() {
    let folders = bash(source(""), "ls -d {api,cli,guest,scheduler,worker,crates/*}/src");
    assert!(folders.lines().count() > 10);
    for folder in folders.lines() {
        let imports = imports_of(&source(folder));
        assert_eq!(modules_held_by_cycles(imports), Imports::new(), "in {folder}");
    }
}

#[test]
fn each_layer_of_core_imports_only_from_lower_layers() {
    let layers = [
        ("db", 1),
        ("engine", 2),
        ("accounts", 3),
        ("apps", 4),
        ("batches", 4),
        ("builds", 4),
        ("environments", 4),
        ("workflows", 5),
    ];
    let layers = BTreeMap::from(layers);
    let imports = imports_of(&source("crates/core/src"));
    assert!(imports["workflows"].contains("engine"));
    for (module, named) in imports {
        let own_layer = layers[module.as_str()];
        for name in named {
            let is_allowed = layers.get(name.as_str()).is_none_or(|layer| *layer < own_layer);
            assert!(is_allowed, "{module} imports {name}");
        }
    }
}

#[test]
fn no_library_depends_on_a_role_and_no_role_on_another() {
    // Lists the manifests that depend on the binary's crate or on a role's crate.
    let search = "grep -lE '^berm(-api|-worker|-scheduler|-agent)?[. ]' {api,guest,scheduler,worker,cli,crates/*}/Cargo.toml";
    assert_eq!(bash(source(""), search), "cli/Cargo.toml");
}

#[test]
fn every_file_that_the_contributors_pages_name_exists() {
    let search = "grep -ohE '`(api|cli|crates|guest|ops|scheduler|tests|worker)/[a-z0-9_./-]+`' CONTRIBUTING.md docs/contributors/*.md";
    let paths = bash(source(""), search);
    let missing: Vec<_> = paths.lines().filter(|path| !source(path.trim_matches('`')).exists()).collect();
    assert!(paths.lines().count() > 40);
    assert!(missing.is_empty(), "{missing:?}");
}
