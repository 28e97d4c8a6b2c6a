"""Contexts. Each is one Jupyter kernel, which keeps its variables from cell to cell."""

import os
import threading
import uuid
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from queue import Empty
from typing import Any

from results import Event, error_event, event_of

LANGUAGE = "python"
DEFAULT_CWD = "/home/user"
CONTEXT_LIMIT = 64
START_SECONDS = 300
POLL_SECONDS = 0.1
KERNEL_SETUP = Path(__file__).with_name("kernel_setup.py")


class RequestError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Context:
    def __init__(self, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.cwd = cwd
        # Held while a cell runs, so cells run one at a time.
        self.lock = threading.Lock()
        self.is_closed = False
        self.manager: Any = None
        self.client: Any = None
        self.start()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": LANGUAGE, "cwd": self.cwd}

    def start(self) -> None:
        # Imported late, so that the server's port opens at once.
        from jupyter_client.manager import KernelManager

        if self.client is not None:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
        # With TCP, the gateway could serve the kernel's ports to anyone.
        self.manager = KernelManager(transport="ipc", ip=f"/tmp/kernel-{uuid.uuid4()}")
        self.manager.start_kernel(cwd=self.cwd, extra_arguments=[f"--IPKernelApp.exec_files={KERNEL_SETUP}"])
        self.client = self.manager.blocking_client()
        self.client.start_channels(stdin=False, hb=False)
        self.client.wait_for_ready(timeout=START_SECONDS)

    def kill(self) -> None:
        """Also ends a running cell, which releases the lock."""
        process = self.manager.provisioner.process
        if process is not None:
            process.kill()
            process.wait()

    def restart(self) -> None:
        self.kill()
        with self.lock:
            if not self.manager.is_alive():
                self.start()

    def close(self) -> None:
        self.is_closed = True
        self.kill()
        with self.lock:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)

    def execute(
        self, code: str, variables: dict[str, str], send: Callable[[Event], None], has_client_left: Callable[[], bool]
    ) -> None:
        with self.lock:
            if self.is_closed:
                send(error_event("ContextRemoved", "The context was removed."))
                return
            if has_client_left():
                return
            if not self.manager.is_alive():
                self.start()
            if variables:
                self.run_quietly(f"_berm_set_variables({variables!r})")
            # Without `stop_on_error=False`, the kernel would drop the cell after one that fails.
            request = self.client.execute(code, allow_stdin=False, stop_on_error=False)
            if not self.forward_events(request, send, has_client_left):
                send(error_event("KernelDied", "The kernel ended or was restarted. Its variables are lost."))
            elif variables:
                self.run_quietly("_berm_set_variables({})")

    def run_quietly(self, code: str) -> None:
        request = self.client.execute(code, silent=True, allow_stdin=False, stop_on_error=False)
        self.forward_events(request, lambda _: None, lambda: False)

    def forward_events(self, request: str, send: Callable[[Event], None], has_client_left: Callable[[], bool]) -> bool:
        """Returns once the cell has ended, or false if the kernel has. A cell without a client is interrupted."""
        is_interrupted = False
        while True:
            if not is_interrupted and has_client_left():
                self.manager.interrupt_kernel()
                is_interrupted = True
            try:
                message = self.client.get_iopub_msg(timeout=POLL_SECONDS)
            except Empty:
                if not self.manager.is_alive():
                    return False
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                # The replies say nothing new, but would pile up.
                while self.client.shell_channel.msg_ready():
                    self.client.get_shell_msg()
                return True
            if event := event_of(message["msg_type"], message["content"]):
                send(event)


class Contexts:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_id: dict[str, Context] = {}
        self.default_id = ""

    def all(self) -> list[Context]:
        self.default()
        return list(self.by_id.values())

    def find(self, context_id: str) -> Context:
        if context_id == "default":
            return self.default()
        context = self.by_id.get(context_id)
        if context is None:
            raise RequestError(HTTPStatus.NOT_FOUND, f"Context {context_id} not found")
        return context

    def default(self) -> Context:
        if context := self.by_id.get(self.default_id):
            return context
        with self.lock:
            if self.default_id not in self.by_id:
                self.default_id = self.create(DEFAULT_CWD).id
            return self.by_id[self.default_id]

    def create(self, cwd: str) -> Context:
        if not os.path.isdir(cwd):
            raise RequestError(HTTPStatus.BAD_REQUEST, f"`cwd` is not a folder: {cwd}")
        with self.lock:
            if len(self.by_id) >= CONTEXT_LIMIT:
                raise RequestError(HTTPStatus.CONFLICT, f"The sandbox already has {CONTEXT_LIMIT} contexts.")
            context = Context(cwd)
            self.by_id[context.id] = context
            return context

    def remove(self, context_id: str) -> None:
        context = self.find(context_id)
        if self.by_id.pop(context.id, None):
            context.close()
