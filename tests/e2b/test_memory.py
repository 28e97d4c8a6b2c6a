"""What only MicroVMs do: templates, snapshots and forks that keep running processes."""

from e2b import Sandbox, Template

from conftest import SERVER, visit


def test_a_server_goes_on_in_every_copy() -> None:
    # The ready command makes the first visit.
    ready = "exec 3<>/dev/tcp/127.0.0.1/8000 && printf '\\r\\n' >&3 && cat <&3"
    start = f"cat /proc/sys/kernel/random/uuid >start-id; {SERVER}"
    Template.build(Template().from_base_image().set_start_cmd(start, ready), "counter", memory_mb=512)
    assert Sandbox.list().next_items() == []

    first, second = Sandbox.create("counter"), Sandbox.create("counter")
    assert first.files.read("start-id") == second.files.read("start-id")
    assert [visit(sandbox, 8000).text for sandbox in (first, first, second)] == ["2", "3", "2"]
    assert first.commands.run("echo $USER $E2B_SANDBOX_ID").stdout == f"user {first.sandbox_id}\n"
    second.kill()

    snapshot = first.create_snapshot()
    assert visit(first, 8000).text == "4"
    [fork] = first.fork()
    assert isinstance(fork, Sandbox)
    assert [visit(sandbox, 8000).text for sandbox in (fork, first)] == ["5", "5"]
    fork.kill()
    first.kill()
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert visit(copy, 8000).text == "4"
