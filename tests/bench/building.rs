//! Rebuilding an image after its last step has changed, and starting from a built image.

use std::cell::Cell;
use std::fs;

use berm_harness::{Buildah, Environment, Setup, bash, output_of};
use serde_json::json;

use crate::figures::{in_turns, milliseconds, print_as_long, print_sooner};

/// A project as they usually go: its dependencies, then its sources, and then a step that is being worked on.
const STEPS: &str = "ENV MODE=production
WORKDIR /app
RUN mkdir vendor && for n in $(seq 2000); do head -c 16000 /dev/urandom >vendor/$n; done
COPY settings.json .
RUN cp settings.json vendor/
COPY src src
RUN cat src/* | md5sum >checksum
";

pub fn run() {
    let buildah = Buildah::start();
    let berm = Setup::containers().set("EGRESS_ALLOW_PRIVATE", "127.0.0.1").start();
    let project = tempfile::tempdir().unwrap();
    bash(&project, "echo {} >settings.json; mkdir src; for n in $(seq 200); do seq $n 2000 >src/$n; done");
    let folder = project.path().to_str().unwrap();
    let version = Cell::new(0);
    let change_last_step = || {
        version.set(version.get() + 1);
        let dockerfile = format!("FROM {}\n{STEPS}RUN echo {} >version\n", buildah.base(), version.get());
        fs::write(project.path().join("Dockerfile"), dockerfile).unwrap();
    };
    let ours = || {
        change_last_step();
        milliseconds(|| output_of(&mut berm.cli(&["image", "build", "app", folder])))
    };
    let theirs = || {
        change_last_step();
        milliseconds(|| buildah.run(&["build", "--layers", "--quiet", "--tag", "app", folder]))
    };
    print_sooner("a rebuild of the last step", "buildah build --layers", &in_turns(15, [&ours, &theirs]));

    let from_image = || berm.environment_with(json!({ "name": "x", "image": "app" }));
    let source = from_image();
    source.sh("true");
    let until_first_run = |create: &dyn Fn() -> Environment| {
        let mut created = None;
        let time = milliseconds(|| created.insert(create()).sh("cat /app/version"));
        created.unwrap().request("DELETE", "").send().expect(200);
        time
    };
    let times = in_turns(39, [&|| until_first_run(&from_image), &|| until_first_run(&|| source.fork())]);
    print_as_long("an Environment from the image, to its first Run's end", "a fork", &times);
}
