"""The SDK's side of a benchmark. For each line of input, makes one call and prints its milliseconds."""

import sys
import time
from collections.abc import Callable

from e2b import Sandbox

sandbox = Sandbox.create(timeout=3600)


def command(_: str) -> None:
    assert sandbox.commands.run("echo ready").stdout == "ready\n"


def upload(path: str) -> None:
    with open(path, "rb") as file:
        sandbox.files.write("large", file)


def download(path: str) -> None:
    with open(path, "wb") as file:
        file.writelines(sandbox.files.read("large", format="stream"))


CALLS: dict[str, Callable[[str], None]] = {"command": command, "upload": upload, "download": download}

for line in sys.stdin:
    name, _, argument = line.strip().partition(" ")
    began = time.perf_counter()
    CALLS[name](argument)
    print((time.perf_counter() - began) * 1000, flush=True)
