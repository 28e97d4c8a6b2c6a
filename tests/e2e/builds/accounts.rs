//! What each account may see, reach and take.

use std::fs;

use berm_harness::{
    Internet, Setup, bash, column, free_address, output_of, start_registry, text, wait_until,
};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{Project, build_with, log_of, run_in, setup};
use crate::images::sample_images;

#[test]
fn an_accounts_images_are_its_own_and_a_registrys_password_reaches_no_image_or_log() {
    let berm = setup().start();
    let (ada, bob) = (berm.stranger(), berm.stranger());
    let folder = sample_images();
    let address = free_address();
    // The bcrypt hash of `secret`.
    fs::write(
        folder.path().join("users"),
        "me:$2b$04$157RIrOuoAZp53ZsdQTYveVTA4PDIcR9JjvzADfKP5JTjHf4Na0Fu\n",
    )
    .unwrap();
    let config = json!({
        "version": "0.1",
        "storage": { "filesystem": { "rootdirectory": folder.path().join("registry") } },
        "http": { "addr": address.to_string() },
        "auth": { "htpasswd": { "realm": "test", "path": folder.path().join("users") } },
    });
    let _registry = start_registry(folder.path(), &config);
    let reference = format!("{address}/tool:v1");
    bash(
        &folder,
        &format!(
            "skopeo copy -q --dest-tls-verify=false --dest-creds me:secret oci:layout:v1 docker://{reference}"
        ),
    );

    let project = Project::new(&format!(
        "FROM {reference}\nRUN env; cat /proc/*/cmdline; echo built >/data/replaced\n"
    ));
    let login = ["--username", "me", "--password", "secret"];
    project.build(&ada, "built", &[&["--registry", &address.to_string()], &login[..]].concat());
    output_of(ada.cli(&["image", "pull", "pulled", &reference]).args(login));
    output_of(ada.cli(&["image", "import", "tool"]).arg(folder.path().join("lower.tar")));
    output_of(berm.cli(&["image", "pull", "tool", &reference]).args(login));
    berm.require_nowhere("me:secret");
    berm.require_nowhere_in_rows("\"secret\"");
    assert_eq!(berm.database.sql("SELECT text FROM build_logs WHERE text LIKE '%secret%'"), [""; 0]);

    // The account's own `tool` hides the operator's.
    assert_eq!(column(&ada.get("/v1/images").data(200), "name"), ["tool", "pulled", "built", "default"]);
    assert_eq!(column(&bob.get("/v1/images").data(200), "name"), ["tool", "default"]);
    let version = |client, image| run_in(client, image, "cat /data/replaced");
    assert_eq!(
        [version(&ada, "built"), version(&ada, "tool"), version(&bob, "tool")],
        ["built", "lower", "upper"]
    );
    bob.post("/v1/environments", json!({ "name": "x", "image": "built" }))
        .send()
        .error(400, "invalid_request");
    // Another account's download is no way around the login.
    assert!(project.fail(&bob, "built").contains("needs a login"));
    ada.request("DELETE", "/v1/images/tool").send().expect(200);
    ada.request("DELETE", "/v1/images/tool").send().error(404, "not_found");
    assert_eq!(ada.get("/v1/images/tool").data(200)["shared"], true);
    ada.post("/v1/builds", json!({ "name": "default", "dockerfile": "FROM tool" }))
        .send()
        .error(400, "invalid_request");
}

#[test]
fn steps_downloads_and_pulls_obey_the_address_guard_unless_an_operator_pulls() {
    let internet = Internet::start();
    let berm = internet.behind(Setup::containers()).start();
    let user = berm.stranger();
    let build =
        |step: &str| build_with(&user, json!({ "name": "x", "dockerfile": format!("FROM default\n{step}") }));
    assert_eq!(
        build("ADD https://a.test/hello /\nRUN curl -sf http://a.test/hello | cmp - /hello")["status"],
        "succeeded"
    );
    assert_eq!(build("RUN curl -sf http://private.test/")["status"], "failed");
    for step in [
        "ADD http://private.test/hello /",
        "ADD https://a.test/away/hello /",
        "FROM private.test/app",
        "FROM registry.test/redirected",
        "COPY --from=registry.test/tokens / /",
    ] {
        let error = &build(step)["error"];
        assert!(text(&error["message"]).contains("not public"), "{step}: {error}");
    }
    for reference in ["private.test/app", "registry.test/redirected", "registry.test/tokens"] {
        let pull = json!({ "name": "x", "reference": reference });
        assert!(
            user.post("/v1/images", pull.clone()).send().error(422, "image_refused").contains("not public")
        );
        // Nothing listens at the private address.
        assert!(
            berm.post("/v1/images", pull).send().error(422, "image_refused").contains("Connection refused")
        );
    }
}

#[test]
fn an_accounts_builds_and_uploads_are_bounded_and_hold_up_no_other_account() {
    let berm = setup().set("BUILDS_PER_ACCOUNT", 1).set("SCRATCH_MIB", 3).set("BUILD_CONTEXT_MIB", 2).start();
    let first = Project::new("FROM default\nRUN echo begun; sleep 1000\n").detach(&berm, "first");
    let quick = Project::new("FROM default\nCOPY . /\n");
    let second = quick.detach(&berm, "second");
    wait_until("the first build", || log_of(&berm, &first).contains("\nbegun\n"));
    let other = berm.stranger();
    quick.build(&other, "other", &[]);
    assert_eq!(berm.get(&second).data(200)["status"], "queued");

    let upload = |client: &berm_harness::Client, byte: u8, kib: usize| {
        let content = vec![byte; kib << 10];
        let path = format!("/v1/build-contexts/{}", hex::encode(Sha256::digest(&content)));
        client.request("PUT", &path).body("application/octet-stream", content).send()
    };
    upload(&berm, 1, 2049).error(413, "payload_too_large");
    upload(&berm, 1, 2000).expect(201);
    upload(&berm, 2, 2000).error(409, "limit_reached");
    berm.request("PUT", "/v1/images/x")
        .body("application/octet-stream", vec![0; 2 << 20])
        .send()
        .error(409, "limit_reached");
    upload(&other, 2, 2000).expect(201);
    // An old upload makes way, unless a build still needs it.
    berm.database.sql("UPDATE scratch_files SET used_at = now() - interval '1 h' RETURNING id");
    upload(&berm, 2, 2000).expect(201);
    berm.post(&format!("{first}/cancel"), json!({})).send().expect(200);
    assert_eq!(berm.ended(&second)["status"], "succeeded");

    quick.write("zeroes", vec![0; 3 << 20]);
    assert!(quick.fail(&other, "other").contains("they take over 2 MiB"));
}
