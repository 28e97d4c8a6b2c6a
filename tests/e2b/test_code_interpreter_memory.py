"""What the code interpreter does only on a MicroVM."""

from e2b_code_interpreter.code_interpreter_sync import Sandbox


def test_forks_and_snapshots_keep_the_variables() -> None:
    with Sandbox.create(timeout=900) as source:
        source.run_code("x = 20")
        snapshot = source.create_snapshot()
        source.run_code("x += 1")
        [fork] = source.fork()
        assert isinstance(fork, Sandbox)
        with fork:
            assert fork.run_code("x += 1; x").text == "22"
        assert source.run_code("x").text == "21"
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert copy.run_code("x").text == "20"
