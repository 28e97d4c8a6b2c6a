//! The presets, with the real agents from npm and the mock model in `tests/node/model.js`.

use std::fs;
use std::process::Command;

use berm_harness::{Cluster, Internet, Process, Setup, bash, column, mirror_addresses, run_examples, source};
use serde_json::Value;

use crate::cli::User;

const KEY: &str = "sk-model-7c41e09b";
/// The start of both MCP servers' credentials.
const TOOL_KEY: &str = "tool-key-52d8";

struct Provider {
    /// The start of the names of the provider's variables.
    prefix: &'static str,
    host: &'static str,
    base_path: &'static str,
}

const ANTHROPIC: Provider = Provider { prefix: "ANTHROPIC", host: "anthropic.a.test", base_path: "" };
const OPENAI: Provider = Provider { prefix: "OPENAI", host: "openai.a.test", base_path: "/v1" };

/// An installation that has a preset's image, and whose sandboxes reach only the test's servers.
struct Scene {
    preset: &'static str,
    berm: Cluster,
    /// Their folder is a repository with the file `answer`.
    user: User,
    model: Process,
    model_port: String,
    _internet: Internet,
}

/// The preset's first Environment builds the image, from the registry that this host's npm uses. No agent runs yet.
fn build_image(preset: &str) -> Cluster {
    let registry = bash("/", "npm config get registry");
    let host = format!("$(node -p 'new URL(\"{registry}\").hostname')");
    let addresses = bash("/", &format!("getent ahosts {host} | cut -d' ' -f1 | sort -u"));
    let mirrors = mirror_addresses();
    let allowed: Vec<_> = addresses.lines().chain(mirrors.lines()).collect();

    let berm = Setup::containers().set("EGRESS_ALLOW_PRIVATE", allowed.join(",")).start();
    let user = User::new(&berm);
    let with_login = format!("NPM_CONFIG_REGISTRY=https://me:secret@npm.a.test berm image build {preset}");
    user.fails(&with_login, 1, "has a login");
    let log = user.sh(&format!(
        "unset ANTHROPIC_BASE_URL OPENAI_BASE_URL
        export NPM_CONFIG_REGISTRY={registry} ANTHROPIC_API_KEY=unused OPENAI_API_KEY=unused
        berm env create first --preset {preset} --block-all 2>&1
        berm run first test ! -e /tmp/ca.pem
        berm env delete first"
    ));
    assert!(log.contains(&format!("Building the image {preset}")), "{log}");
    berm
}

impl Scene {
    fn start(preset: &'static str) -> Self {
        let mut berm = build_image(preset);
        let internet = Internet::start();
        berm.reconfigure(|setup| internet.behind(setup));

        let mut node = Command::new("node");
        node.arg(source("tests/node/model.js")).arg(internet.address.to_string());
        node.arg(internet.file("cert.pem")).arg(internet.file("key.pem"));
        let model = Process::start(node, &internet.file("model.log"));
        let model_port =
            model.await_line("its port", |line| line.strip_prefix("listening on port ").map(String::from));

        let user = User::new(&berm);
        user.sh("git init -q; echo 0 >answer; git add answer
            git -c user.name=test -c user.email=test@localhost commit -qm first");
        Self { preset, berm, user, model, model_port, _internet: internet }
    }

    /// The flag that points an agent at the mock model in place of this provider.
    fn base_url_flag(&self, provider: &Provider) -> String {
        let Provider { prefix, host, base_path } = provider;
        format!("--env {prefix}_BASE_URL=https://{host}:{}{base_path}", self.model_port)
    }

    /// Sends a prompt to the Environment `fix`, and returns the agent's answer without its progress.
    #[track_caller]
    fn ask(&self, flags: &str, prompt: &str) -> String {
        self.user.sh(&format!("berm run fix --separate-streams {flags} --prompt -- '{prompt}'"))
    }

    /// Checks all that the presets have in common, in a new Environment named `fix`.
    fn check_preset(&self, providers: &[Provider]) {
        self.check_three_commands(providers);
        let session = self.user.sh("berm env runs fix --json | jq -r '.[0].sessionId'");
        let same_session = format!("--session {session}");
        assert_eq!(self.ask(&same_session, "Run `id -u`."), "1000");

        // The prompt begins like a flag, has many lines, and is sent from another folder.
        let awkward = format!("--help\n{}Repeat my prompts.", "filler\n".repeat(5000));
        assert_eq!(
            self.ask(&format!("{same_session} --cwd /tmp"), &awkward),
            "Write 42 to the file answer. Run `id -u`. Repeat my prompts."
        );
        assert_eq!(self.ask("", "Repeat my prompts."), "Repeat my prompts.");

        self.check_mcp_servers(providers[0].host);
        self.user.fails("berm run fix --prompt 'Refuse this.' >&2", 1, "The model refuses.");
        let without_keys = "berm run fix -e ANTHROPIC_API_KEY= -e OPENAI_API_KEY= --prompt Hello >&2";
        self.user.fails(without_keys, 1, "has no key");
        self.check_what_is_left();
    }

    fn check_three_commands(&self, providers: &[Provider]) {
        let mut create = format!("berm env create fix --preset {} --from . --block-all", self.preset);
        for provider in providers {
            create = format!("{}_API_KEY={KEY} {create} {}", provider.prefix, self.base_url_flag(provider));
        }
        self.user.sh(&format!("unset ANTHROPIC_API_KEY OPENAI_API_KEY; {create}"));
        assert_eq!(self.ask("", "Write 42 to the file answer."), "Done.");
        self.user.sh("berm env diff fix --from start | git apply");
        assert_eq!(self.user.sh("git status --short; cat answer"), " M answer\n42");
    }

    /// The server over HTTP is on the model's host, which the network policy admits.
    fn check_mcp_servers(&self, host: &str) {
        // The local server is slow to start, as one behind `npx` is.
        self.user.sh(&format!(
            "export LOCAL=\"{TOOL_KEY} it's local\" REMOTE={TOOL_KEY}-remote
            berm env push fix {server:?} /tmp/server.mjs
            berm env mcp set fix local --credential-from TOOL_KEY=LOCAL -- sh -c 'sleep 3; node /tmp/server.mjs'
            berm env mcp set fix remote --credential-from X-Tool-Key=REMOTE --server-url https://{host}:{port}/mcp",
            server = source("tests/node/tool-server.js"),
            port = self.model_port
        ));
        // The tool returns its server's credential backwards.
        let credential_of = |server: &str| -> String {
            self.ask("", &format!("Call the server {server}.")).chars().rev().collect()
        };
        assert_eq!(credential_of("local"), format!("{TOOL_KEY} it's local"));
        assert_eq!(credential_of("remote"), format!("{TOOL_KEY}-remote"));
    }

    fn check_what_is_left(&self) {
        let in_guest = |script: &str| self.user.sh(&format!("berm run fix --user root '{script}; true'"));
        assert_eq!(in_guest("git status --short --ignored; ls .git | grep opencode"), " M answer");
        assert_eq!(in_guest("grep -rls \"Write 42\\|echo 42\" /home /tmp /var/tmp /workspace"), "");
        // The brackets keep the pattern from matching a copy of this script.
        let everywhere = "/dev/shm /etc /home /run /tmp /var/tmp /workspace /proc/[0-9]*/environ";
        assert_eq!(in_guest(&format!("grep -rls \"[s]{}\" {everywhere}", &KEY[1..])), "");
    }

    /// The `model` of each request that the mock model has received.
    fn requested_models(&self) -> Vec<String> {
        column(&Value::Array(self.requests()), "model")
    }

    fn requests(&self) -> Vec<Value> {
        self.model.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    #[track_caller]
    fn check_choice_of_model(&self, setting: &str, model: &str) {
        assert_eq!(self.ask(&format!("--env {setting}"), "Run `echo chosen`."), "chosen");
        assert_eq!(self.requested_models().last().unwrap(), model);
    }

    /// Requires that the model always got the key, that no credential was stored, and that no other host was tried.
    fn finish(self) {
        for request in self.requests() {
            let scheme = if request["path"] == "/v1/responses" { "Bearer " } else { "" };
            assert_eq!(request["key"], format!("{scheme}{KEY}"), "{request}");
        }
        let refusals = "berm env events fix --json | jq '.[] | select(.kind == \"egress_refused\")'";
        assert_eq!(self.user.sh(refusals), "");
        self.berm.require_nowhere(KEY);
        self.berm.require_nowhere(TOOL_KEY);
    }
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn claude_code_works_and_its_guide_prints_what_it_says() {
    let scene = Scene::start("claude-code");

    // In the guide's shell, each new Environment is pointed at the mock model.
    let startup = tempfile::NamedTempFile::new().unwrap();
    let wrapper =
        r#"berm() { if [[ "$1 $2" == 'env create' ]]; then set -- "$@" FLAG; fi; command berm "$@"; }"#;
    fs::write(&startup, wrapper.replace("FLAG", &scene.base_url_flag(&ANTHROPIC))).unwrap();
    let mut shell = scene.user.bash();
    shell.env("BASH_ENV", startup.path()).env("ANTHROPIC_API_KEY", KEY);
    // The guide ends with a batch of two prompts that borrows the Environment's key.
    run_examples(&fs::read_to_string(source("docs/users/agents.md")).unwrap(), "# → ", &mut shell);
    scene.user.sh("berm env delete fix; git checkout -q answer; git clean -qfd");

    scene.check_preset(&[ANTHROPIC]);
    scene.check_choice_of_model("ANTHROPIC_MODEL=another", "another");
    scene.finish();
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn codex_works() {
    let scene = Scene::start("codex");
    scene.check_preset(&[OPENAI]);
    scene.check_choice_of_model("CODEX_MODEL=gpt-6-luna", "gpt-6-luna");
    scene.finish();
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn opencode_works_with_both_providers() {
    let scene = Scene::start("opencode");
    scene.check_preset(&[ANTHROPIC, OPENAI]);
    scene.check_choice_of_model("OPENCODE_MODEL=anthropic/claude-haiku-4-5", "claude-haiku-4-5");
    scene.check_choice_of_model("OPENCODE_MODEL=openai/gpt-5.5", "gpt-5.5");
    scene.finish();
}
