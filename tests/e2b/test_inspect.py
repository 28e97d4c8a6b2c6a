"""Inspect's checks for a sandbox provider, through its adapter for E2B."""

from collections.abc import AsyncIterator

import pytest
from e2b import AsyncSandbox
from inspect_ai.util._sandbox.self_check import *
from inspect_sandboxes.e2b._single_env import E2BSingleServiceEnvironment

FILES_AS_ROOT = "the adapter reads and writes files as root, whom no permission stops"
NO_USER_ARGUMENT = "the adapter's file methods take no `user`"

# The checks that no server of E2B's protocol can pass, each with the cause.
KNOWN_FAILURES = {
    "test_exec_as_nonexistent_user": "the protocol answers `unauthenticated`, and the adapter does not catch that",
    "test_exec_large_command": "the adapter joins the command into one argument, which Linux limits to 128 KiB",
    "test_exec_permission_error": "the adapter never raises PermissionError for a command",
    "test_exec_timeout_not_raised_on_fast_signal_death": "the protocol reports death by a signal as -1",
    "test_read_file_as_user": NO_USER_ARGUMENT,
    "test_write_file_as_user": NO_USER_ARGUMENT,
    "test_read_file_not_allowed": FILES_AS_ROOT,
    "test_write_binary_file_without_permissions": FILES_AS_ROOT,
    "test_write_text_file_without_permissions": FILES_AS_ROOT,
}


@pytest.fixture(scope="module")
async def shared_sandbox() -> AsyncIterator[AsyncSandbox]:
    async with await AsyncSandbox.create(timeout=900) as sandbox:
        yield sandbox


@pytest.fixture
async def sandbox_env(request: pytest.FixtureRequest, shared_sandbox: AsyncSandbox) -> object:
    if cause := KNOWN_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=cause))
    return E2BSingleServiceEnvironment(shared_sandbox)
