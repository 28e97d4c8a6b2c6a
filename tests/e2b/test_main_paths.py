"""One pass through what most programs do. It runs on both generations of the SDK, and on every driver."""

import httpx
import pytest
from e2b import CommandExitException, FileType, PtySize, Sandbox

from conftest import SERVER, visit, wait_until


def test_commands_files_ports_pauses_and_snapshots(sandbox: Sandbox) -> None:
    result = sandbox.commands.run("echo $USER $PWD $OF_SANDBOX $OWN; sudo id -u >&2", envs={"OWN": "two"})
    assert (result.stdout, result.stderr) == ("user /home/user one two\n", "0\n")
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("exit 3")
    assert failure.value.exit_code == 3

    watcher = sandbox.files.watch_dir("/home/user")
    assert sandbox.files.write("notes/a.txt", "héllo").path == "/home/user/notes/a.txt"
    assert sandbox.commands.run("stat -c %U notes/a.txt; cat notes/a.txt").stdout == "user\nhéllo"
    assert [(entry.name, entry.type) for entry in sandbox.files.list("notes")] == [("a.txt", FileType.FILE)]
    assert httpx.get(sandbox.download_url("notes/a.txt")).text == "héllo"
    wait_until(lambda: any(event.name == "notes" for event in watcher.get_new_events()))

    terminal = sandbox.pty.create(PtySize(rows=30, cols=100), timeout=0)
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    printed: list[bytes] = []
    terminal.wait(on_pty=printed.append)
    assert b"30 100" in b"".join(printed)

    # The server counts its visits in memory, so the count shows that it has outlived the pause.
    sandbox.commands.run(SERVER, background=True, timeout=0)
    wait_until(lambda: visit(sandbox, 8000).status_code == 200)
    sandbox.pause()
    assert not sandbox.is_running()
    assert visit(sandbox, 8000).status_code == 502
    sandbox.connect()
    assert visit(sandbox, 8000).text == "2"

    wait_until(sandbox.get_metrics)
    metric = sandbox.get_metrics()[-1]
    assert 0 < metric.mem_used < metric.mem_total
    assert 0 < metric.disk_used < metric.disk_total

    snapshot = sandbox.create_snapshot()
    assert sandbox.kill()
    assert not sandbox.is_running()
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert copy.commands.run("cat notes/a.txt; echo $OF_SANDBOX").stdout == "hélloone\n"
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
