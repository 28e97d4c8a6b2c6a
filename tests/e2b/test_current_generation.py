"""What only the current SDK can do."""

import io

import pytest
from e2b import FileType, Sandbox, SandboxException, Volume


def test_forks_get_the_same_files_and_go_their_own_ways(sandbox: Sandbox) -> None:
    sandbox.files.write("state", "shared")
    first, second = sandbox.fork(count=2, timeout=60)
    assert isinstance(first, Sandbox) and isinstance(second, Sandbox)
    with first, second:
        first.files.write("state", "changed")
        assert [each.files.read("state") for each in (sandbox, first, second)] == ["shared", "changed", "shared"]
        assert second.commands.run("echo $OF_SANDBOX $E2B_SANDBOX_ID").stdout == f"one {second.sandbox_id}\n"
        assert second.get_info().metadata == {"suite": "berm"}


def test_a_name_stands_for_its_newest_snapshot(sandbox: Sandbox) -> None:
    for content in ["old", "new"]:
        sandbox.files.write("state", content)
        sandbox.create_snapshot(name="prepared")
    assert len(Sandbox.list_snapshots(name="prepared").next_items()) == 2
    with Sandbox.create("prepared:default") as copy:
        assert Sandbox.delete_snapshot("prepared")
        assert copy.files.read("state") == "new"
    assert not Sandbox.delete_snapshot("prepared")


def test_a_pause_without_memory_keeps_the_files_and_ends_the_processes(sandbox: Sandbox) -> None:
    sandbox.commands.run("echo kept >file")
    sandbox.commands.run("sleep 100", background=True)
    assert sandbox.pause(keep_memory=False)
    assert not sandbox.pause()
    sandbox.connect()
    assert sandbox.commands.list() == []
    assert sandbox.files.read("file") == "kept\n"


def test_input_and_files_can_be_streamed(sandbox: Sandbox) -> None:
    counter = sandbox.commands.run("wc -c", background=True, stdin=True)
    sandbox.commands.stream_input(counter.pid, iter([b"x" * 100_000] * 30))
    sandbox.commands.close_stdin(counter.pid)
    assert counter.wait().stdout == "3000000\n"

    content = bytes(range(256)) * 50_000
    sandbox.files.write("large", io.BytesIO(content))
    assert b"".join(sandbox.files.read("large", format="stream")) == content


def test_a_symlink_is_told_from_its_target(sandbox: Sandbox) -> None:
    sandbox.commands.run("ln -s /etc link")
    link = sandbox.files.get_info("link")
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, "/etc")
    assert sandbox.files.exists("link/passwd")


def test_volumes_and_snapshots_of_a_containers_memory_are_refused(sandbox: Sandbox) -> None:
    with pytest.raises(Exception, match="berm has no volumes"):
        Volume.create("shared")
    with pytest.raises(SandboxException, match="needs a MicroVM"):
        sandbox.create_snapshot(mode="full")
