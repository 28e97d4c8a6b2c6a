//! Each Dockerfile in `dockerfiles` gives the same image in berm as in buildah.

use std::collections::BTreeSet;
use std::fs;

use berm_harness::{Buildah, bash, source, text};
use serde_json::{Value, json};

use super::{Project, run_in, setup};

/// Prints each path with its type, mode, owner and link target, each file's links and hash, and small files' text. It leaves out what
/// a runtime puts into any image, such as berm's certificate.
const LIST_FILES: &str = r#"cd /; paths() {
    find . -mindepth 1 \( -path ./dev -o -path ./proc -o -path ./sys -o -path ./run -o -path ./workspace \
        -o -path ./etc/ssl -o -path ./usr/local/share -o -path ./etc/berm -o -path ./etc/hosts -o -path ./etc/hostname -o -path ./etc/resolv.conf \) -prune -o "$@"
}
paths -exec stat -c '%N %F %a %u:%g' {} +
paths -type f -exec stat -c '%n has %h links' {} +
paths -type f -exec md5sum {} +
paths -type f -size -2 -exec grep -H '^[ -~]*$' {} + || true"#;

fn lines(listing: &str) -> BTreeSet<String> {
    listing.lines().map(String::from).collect()
}

/// An image's configuration, with an absent or empty value as null.
fn settings(values: [&Value; 4]) -> Vec<Value> {
    values.map(|value| if *value == "" || *value == json!([]) { Value::Null } else { value.clone() }).into()
}

#[test]
fn files_modes_owners_and_variables_equal_buildahs() {
    let buildah = Buildah::start();
    let berm = setup().start();
    let project = Project::new("");
    bash(&project.folder, include_str!("context.sh"));
    let context = project.folder.path().to_str().unwrap();
    let arguments = [
        format!("BASE={}", buildah.base()),
        format!("URL=http://{}/v2/", buildah.registry),
        "GIVEN=given".into(),
    ];
    let flags: Vec<_> = arguments.iter().flat_map(|argument| ["--build-arg", argument]).collect();

    let mut differences = Vec::new();
    let dockerfiles: Vec<_> = fs::read_dir(source("tests/e2e/builds/dockerfiles"))
        .unwrap()
        .map(|file| file.unwrap().path())
        .collect();
    assert!(dockerfiles.len() >= 15);
    for dockerfile in dockerfiles {
        let name = dockerfile.file_stem().unwrap().to_str().unwrap();
        let name = format!("judged-{name}");
        project.write("Dockerfile", fs::read(&dockerfile).unwrap());
        project.build(&berm, &name, &flags);
        let mut ours =
            lines(&run_in(&berm, &name, &format!("{LIST_FILES}; tr '\\0' '\\n' </etc/berm/image-env.v1")));
        let config = berm.get(&format!("/v1/images/{name}")).data(200)["config"].take();
        ours.insert(
            json!(settings(["user", "workdir", "entrypoint", "cmd"].map(|field| &config[field]))).to_string(),
        );

        buildah.run(
            &[
                &["build", "--quiet", "--format=docker", "--http-proxy=false", "--tag", &name],
                &flags[..],
                &[context],
            ]
            .concat(),
        );
        let container = buildah.run(&["from", "--pull=never", &name]);
        let mut theirs = lines(&buildah.run(&[
            "run",
            "--user=0:0",
            "--workingdir=/",
            &container,
            "/bin/sh",
            "-c",
            LIST_FILES,
        ]));
        let inspected: Value =
            serde_json::from_str(&buildah.run(&["inspect", "--type=image", &name])).unwrap();
        let config = &inspected["Docker"]["config"];
        theirs.extend(config["Env"].as_array().unwrap().iter().map(|variable| text(variable).into()));
        theirs.insert(
            json!(settings(["User", "WorkingDir", "Entrypoint", "Cmd"].map(|field| &config[field])))
                .to_string(),
        );

        assert!(theirs.len() > 100, "{name}: {theirs:?}");
        differences.extend(ours.difference(&theirs).map(|line| format!("{name}, only berm: {line}")));
        differences.extend(theirs.difference(&ours).map(|line| format!("{name}, only buildah: {line}")));
    }
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
}

/// The expected results follow Docker's reference.
#[test]
fn what_buildah_cannot_build_here_is_built_too() {
    let berm = setup().start();
    let project = Project::new(
        "FROM default\nCOPY --link Dockerfile /linked/\nRUN <<END\n#!/usr/bin/awk -f\nBEGIN { print \"from awk\" >\"/awk\" }\nEND\n",
    );
    project.build(&berm, "unjudged", &[]);
    assert_eq!(run_in(&berm, "unjudged", "ls /linked; cat /awk"), "Dockerfile\nfrom awk");
}
