"""E2B's code interpreter SDK, on the image that `berm image build code-interpreter-v1` makes."""

import base64
from collections.abc import Iterator

import pytest
from e2b import TimeoutException
from e2b_code_interpreter.code_interpreter_sync import Sandbox

from conftest import visit


@pytest.fixture(scope="module")
def interpreter() -> Iterator[Sandbox]:
    created = Sandbox.create(timeout=900, envs={"OF_SANDBOX": "one", "PYTHONPATH": "/srv"})
    yield created
    created.kill()


def test_cells_share_state_also_across_a_pause(interpreter: Sandbox) -> None:
    first = interpreter.run_code("x = 20")
    interpreter.pause()
    interpreter.connect()
    second = interpreter.run_code("x + 1")
    assert second.text == "21"
    assert first.execution_count is not None and second.execution_count == first.execution_count + 1
    assert interpreter.run_code("['a', 'b']").text == "['a', 'b']"
    assert interpreter.run_code("import os; os.getcwd()").text == "/home/user"


def test_contexts_are_separate_and_can_be_restarted_and_removed(interpreter: Sandbox) -> None:
    context = interpreter.create_code_context(cwd="/tmp")
    assert interpreter.run_code("y = 1; import os; os.getcwd()", context=context).text == "/tmp"
    assert interpreter.run_code("'y' in dir()").text == "False"
    assert context.id in [listed.id for listed in interpreter.list_code_contexts()]
    interpreter.restart_code_context(context)
    assert interpreter.run_code("'y' in dir()", context=context).text == "False"
    interpreter.remove_code_context(context)
    assert context.id not in [listed.id for listed in interpreter.list_code_contexts()]
    with pytest.raises(Exception, match="only Python"):
        interpreter.run_code("1", language="r")


def test_an_error_or_a_dead_kernel_ends_only_its_cell(interpreter: Sandbox) -> None:
    error = interpreter.run_code("1 / 0").error
    assert error and (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback
    death = interpreter.run_code("import os; os._exit(1)").error
    assert death and death.name == "KernelDied"
    assert interpreter.run_code("2").text == "2"


def test_output_arrives_while_the_cell_runs(interpreter: Sandbox) -> None:
    code = (
        "import os, sys, time\nprint('first', flush=True)\n"
        "while not os.path.exists('/tmp/seen'): time.sleep(0.05)\nprint('second', file=sys.stderr)"
    )
    execution = interpreter.run_code(code, on_stdout=lambda _: interpreter.files.write("/tmp/seen", ""))
    assert (execution.logs.stdout, execution.logs.stderr) == (["first\n"], ["second\n"])


def test_tables_json_and_plots_come_back(interpreter: Sandbox) -> None:
    table = interpreter.run_code("import pandas as pd; pd.DataFrame({'a': [1, 2], 'b': [0.5, None]})").results[0]
    assert table.data == {"a": [1, 2], "b": [0.5, None]}
    assert table.html and "<table" in table.html
    assert interpreter.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    plot = interpreter.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()").results[0]
    assert plot.png and base64.b64decode(plot.png).startswith(b"\x89PNG")


def test_a_cells_variables_last_for_that_cell(interpreter: Sandbox) -> None:
    code = "import os; os.environ['OF_SANDBOX'] + os.environ.get('OF_CELL', '')"
    assert interpreter.run_code(code, envs={"OF_SANDBOX": "two", "OF_CELL": "'"}).text == "two'"
    assert interpreter.run_code(code).text == "one"


def test_cells_run_as_root_and_commands_as_user(interpreter: Sandbox) -> None:
    assert interpreter.run_code("import os, sys; os.getuid(), '/srv' in sys.path").text == "(0, True)"
    assert interpreter.commands.run("whoami").stdout == "user\n"
    interpreter.run_code("open('shared', 'w').write('cell')")
    assert interpreter.files.read("shared") == "cell"
    interpreter.files.write("shared", "sdk")
    assert interpreter.run_code("open('shared').read()").text == "sdk"


def test_a_cell_is_interrupted_at_its_timeout(interpreter: Sandbox) -> None:
    with pytest.raises(TimeoutException):
        interpreter.run_code("kept = 1\nimport time; time.sleep(1000)", timeout=2)
    assert interpreter.run_code("kept", timeout=200).text == "1"


def test_a_visitor_without_a_token_runs_no_code(interpreter: Sandbox) -> None:
    assert visit(interpreter, 49999).status_code in (401, 403)
