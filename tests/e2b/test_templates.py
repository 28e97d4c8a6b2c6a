"""Templates, with both generations of the SDK."""

from pathlib import Path

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_port
from e2b.template.logger import LogEntry

from conftest import visit


def output_of(template: str, command: str) -> str:
    sandbox = Sandbox.create(template)
    try:
        return sandbox.commands.run(command).stdout
    finally:
        sandbox.kill()


def test_steps_follow_e2bs_rules_and_are_cached(tmp_path: Path) -> None:
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.txt").write_text("a\n")
    (tmp_path / "one.txt").write_text("one\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("one.txt", "in-home.txt")
        .run_cmd("echo $(whoami) $PWD >where; sudo true")
        .set_envs({"PLACE": "/srv/app", "PATH": "/opt/bin:$PATH"})
        .set_workdir("$PLACE")
        .copy("src", "copied", mode=0o750)
        .copy("*.txt", "texts/", user="root")
        .run_cmd("cat /proc/sys/kernel/random/uuid >/random; echo $PATH | cut -d: -f1 >/path", user="root")
        .set_user("ada")
    )
    entries: list[LogEntry] = []
    Template.build(template, "steps", cpu_count=2, memory_mb=512, on_build_logs=entries.append)
    assert any("Step 2 (RUN" in entry.message for entry in entries)
    script = "echo $(whoami) $PWD $PLACE; cat /home/user/{where,in-home.txt} /path; stat -c '%U %a' copied/* texts/*"
    assert output_of("steps", script) == "ada /srv/app /srv/app\nuser /home/user\none\n/opt/bin\nuser 750\nroot 644\n"
    assert output_of("steps", "echo $PATH").startswith("/opt/bin:")
    sandbox = Sandbox.create("steps")
    assert sandbox.commands.run("echo $PATH", envs={"PATH": "/a b:/bin"}).stdout.startswith("/a b:/bin:")
    assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (2, 512)
    random = sandbox.files.read("/random")
    sandbox.kill()

    Template.build(template, "steps")
    assert output_of("steps", "cat /random") == random
    Template.build(template, "steps", skip_cache=True)
    assert output_of("steps", "cat /random") != random
    Template.build(Template().from_template("steps").run_cmd("whoami >/tmp/who"), "child")
    assert output_of("child", "pwd; cat /tmp/who") == "/srv/app\nada\n"


def test_a_sandbox_begins_with_its_start_command_ready() -> None:
    start = "sleep 1; echo $OF_SANDBOX >index.html; python3 -m http.server 8000"
    Template.build(Template().from_base_image().set_start_cmd(start, wait_for_port(8000)), "server")
    sandbox = Sandbox.create("server", envs={"OF_SANDBOX": "given"})
    assert sandbox.commands.run("curl -s localhost:8000").stdout == "given\n"
    assert visit(sandbox, 8000).text == "given\n"
    sandbox.kill()


def test_a_failed_step_or_start_command_fails_the_build() -> None:
    with pytest.raises(BuildException, match="(?s)Step 2 .*code 3.*the cause"):
        Template.build(Template().from_base_image().run_cmd("true").run_cmd("echo the cause; exit 3"), "broken")
    with pytest.raises(BuildException, match="(?s)Start .*code 127"):
        Template.build(Template().from_base_image().set_start_cmd("./absent", wait_for_port(1)), "broken")
    assert not Template.exists("broken")


def test_tags_name_builds() -> None:
    first = Template.build(Template().from_base_image().run_cmd("echo 1 >version"), "tagged:v1", tags=["stable"])
    Template.build(Template().from_base_image().run_cmd("echo 2 >version"), "tagged")
    assert Template.exists("tagged") and Template.exists("tagged:v1") and not Template.exists("tagged:v2")
    assert Template.assign_tags("tagged:v1", "old").build_id == first.build_id
    Template.remove_tags("tagged", "stable")
    assert sorted(tag.tag for tag in Template.get_tags(first.template_id)) == ["default", "old", "v1"]
    names = ["tagged", "tagged:default", "tagged:old", f"tagged:{first.build_id}"]
    assert [output_of(name, "cat version") for name in names] == ["2\n", "2\n", "1\n", "1\n"]
    with pytest.raises(Exception, match="does not exist"):
        Sandbox.create("tagged:stable")


def test_a_dockerfile_is_a_template_too(tmp_path: Path) -> None:
    (tmp_path / "note").write_text("copied\n")
    dockerfile = "FROM default\nWORKDIR /app\nCOPY note .\nENV MODE=test\nRUN echo built >>note\n"
    Template.build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), "converted")
    assert output_of("converted", "cat note; echo $MODE") == "copied\nbuilt\ntest\n"
