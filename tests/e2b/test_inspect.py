"""Inspect's checks for a sandbox provider, through its adapter for E2B."""

from collections.abc import AsyncIterator

import pytest
from e2b import AsyncSandbox
from inspect_ai.util._sandbox.self_check import *
from inspect_sandboxes.e2b._single_env import E2BSingleServiceEnvironment

# The checks that no server of E2B's protocol can pass, each with the cause.
KNOWN_FAILURES: dict[str, str] = {}


@pytest.fixture(scope="module")
async def shared_sandbox() -> AsyncIterator[AsyncSandbox]:
    async with await AsyncSandbox.create(timeout=900) as sandbox:
        yield sandbox


@pytest.fixture
async def sandbox_env(request: pytest.FixtureRequest, shared_sandbox: AsyncSandbox) -> object:
    if cause := KNOWN_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=cause))
    return E2BSingleServiceEnvironment(shared_sandbox)
