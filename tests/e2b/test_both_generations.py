"""What both generations of the SDK can do, beyond the main paths."""

import asyncio
import uuid

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FilesystemEvent,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from conftest import visit, wait_until


def test_a_process_takes_input_and_outlives_its_connection(sandbox: Sandbox) -> None:
    started = sandbox.commands.run("cat", background=True, stdin=True)
    started.disconnect()
    assert [(found.pid, found.args[-1]) for found in sandbox.commands.list()] == [(started.pid, "cat")]

    attached = sandbox.commands.connect(started.pid)
    sandbox.commands.send_stdin(started.pid, "line\n" * 50_000)
    sandbox.commands.close_stdin(started.pid)
    assert attached.wait().stdout == "line\n" * 50_000
    assert not sandbox.commands.kill(started.pid)


def test_a_kill_or_a_timeout_ends_a_process_with_its_children(sandbox: Sandbox) -> None:
    sleeper = sandbox.commands.run("sleep 100 & sleep 100", background=True)
    assert sleeper.kill()
    with pytest.raises(CommandExitException) as failure:
        sleeper.wait()
    assert failure.value.exit_code == -1

    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 100 & sleep 100", timeout=1)
    wait_until(lambda: sandbox.commands.run("pgrep -cx sleep; true").stdout == "0\n")


def test_a_command_gets_its_user_and_folder_or_a_clear_error(sandbox: Sandbox) -> None:
    assert sandbox.commands.run("echo $HOME $PWD", user="root", cwd="/etc").stdout == "/root /etc\n"
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(InvalidArgumentException, match="/absent"):
        sandbox.commands.run("true", cwd="/absent")


def test_all_output_arrives_however_much_there_is(sandbox: Sandbox) -> None:
    result = sandbox.commands.run("seq 1000000; seq 200000 >&2")
    assert result.stdout == "".join(f"{number}\n" for number in range(1, 1_000_001))
    assert result.stderr.count("\n") == 200_000


def test_files_of_any_name_and_content_come_back(sandbox: Sandbox) -> None:
    content = bytes(range(256)) * 3000
    names = ["plain", "with space", 'quo"te', "ünï/çödé", "100%", "a+b&c=d", "semi;colon", "back\\slash"]
    written = sandbox.files.write_files([{"path": name, "data": content} for name in names])
    assert [entry.path for entry in written] == [f"/home/user/{name}" for name in names]
    for name in names:
        assert sandbox.files.read(name, format="bytes") == content

    sandbox.files.write("packed", "text " * 1000, gzip=True, use_octet_stream=True, metadata={"origin": "test"})
    assert sandbox.files.read("packed", gzip=True) == "text " * 1000
    assert sandbox.files.get_info("packed").metadata == {"origin": "test"}


def test_folders_are_made_moved_listed_and_removed(sandbox: Sandbox) -> None:
    assert sandbox.files.make_dir("a/b")
    assert not sandbox.files.make_dir("a/b")
    assert sandbox.files.rename("a", "new/place").type == FileType.DIR
    listed = sandbox.files.list("new", depth=2)
    assert [(entry.path, entry.owner, entry.permissions) for entry in listed] == [
        ("/home/user/new/place", "user", "drwxr-xr-x"),
        ("/home/user/new/place/b", "user", "drwxr-xr-x"),
    ]
    sandbox.files.remove("new")
    assert not sandbox.files.exists("new")
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("new")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.remove("")


def test_a_signed_url_is_good_for_one_path_and_one_operation(sandbox: Sandbox) -> None:
    upload = sandbox.upload_url("signed", use_signature_expiration=60)
    assert httpx.post(upload, files={"file": b"0123456789"}).status_code == 200
    download = sandbox.download_url("signed", use_signature_expiration=60)
    assert httpx.get(download, headers={"Range": "bytes=2-4"}).text == "234"

    assert httpx.get(upload).status_code == 401
    assert httpx.post(download, files={"file": b"x"}).status_code == 401
    assert httpx.get(download.replace("path=signed", "path=.bashrc")).status_code == 401
    assert httpx.get(sandbox.download_url("signed", use_signature_expiration=-5)).status_code == 401


def test_sandboxes_are_listed_by_metadata_and_state_in_pages() -> None:
    metadata = {"a key": f"a&b=100% {uuid.uuid4()}"}
    with Sandbox.create(metadata=metadata) as first, Sandbox.create(metadata=metadata) as second:
        first.pause()
        pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=1)
        assert [[found.sandbox_id for found in pages.next_items()] for _ in range(2)] == [
            [second.sandbox_id],
            [first.sandbox_id],
        ]
        assert not pages.has_next
        paused = Sandbox.list(SandboxQuery(metadata=metadata, state=[SandboxState.PAUSED])).next_items()
        assert [(found.sandbox_id, found.metadata) for found in paused] == [(first.sandbox_id, metadata)]


def test_a_deadline_kills_a_sandbox_even_during_a_command(sandbox: Sandbox) -> None:
    deadline = sandbox.get_info().end_at
    sandbox.connect(timeout=10)
    assert sandbox.get_info().end_at == deadline

    running = sandbox.commands.run("sleep 100", background=True)
    sandbox.set_timeout(1)
    with pytest.raises(TimeoutException):
        running.wait()
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    with pytest.raises(TimeoutException):
        sandbox.files.exists("anything")


def test_a_deadline_can_pause_a_sandbox_and_a_call_resumes_it() -> None:
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sleeper = sandbox.commands.run("sleep 100", background=True, timeout=0)
        sandbox.set_timeout(0)
        wait_until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        assert [found.pid for found in sandbox.commands.list()] == [sleeper.pid]
        assert sandbox.get_info().state == SandboxState.RUNNING


def test_a_private_port_needs_the_traffic_token() -> None:
    with Sandbox.create(network={"allow_public_traffic": False}) as sandbox:
        token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token or ""}
        assert "port is not open" in visit(sandbox, 8000, token).text
        sandbox.commands.run("python3 -m http.server 8000", background=True)
        wait_until(lambda: visit(sandbox, 8000, token).status_code == 200)
        assert visit(sandbox, 8000).status_code == 403


def test_what_berm_lacks_is_refused() -> None:
    with pytest.raises(SandboxException, match="MCP gateway"):
        Sandbox.create(mcp={"duckduckgo": {}})
    with pytest.raises(SandboxException, match="volumeMounts"):
        Sandbox.create(volume_mounts={"/data": "shared"})
    with pytest.raises(SandboxException, match="'absent' was not found"):
        Sandbox.create("absent")


async def test_the_async_client_runs_commands_side_by_side_and_streams_file_events() -> None:
    async with await AsyncSandbox.create() as sandbox:
        events: asyncio.Queue[FilesystemEvent] = asyncio.Queue()
        watcher = await sandbox.files.watch_dir("/home/user", events.put_nowait, recursive=True)
        await sandbox.files.write("started", "")
        event = await events.get()
        assert (event.name, event.type) == ("started", FilesystemEventType.CREATE)
        await watcher.stop()

        # Each command waits until all have begun.
        script = "touch /tmp/began.$N; until [ $(ls /tmp/began.* | wc -l) = 8 ]; do sleep 0.05; done; echo $N"
        results = await asyncio.gather(*(sandbox.commands.run(script, envs={"N": str(n)}) for n in range(8)))
        assert [int(result.stdout) for result in results] == list(range(8))

        await sandbox.pause()
        resumed = await AsyncSandbox.connect(sandbox.sandbox_id)
        assert await resumed.files.exists("started")
