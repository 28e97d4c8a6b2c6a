"""Pydantic AI's conformance suite for a workspace, through its adapter for E2B."""

from collections.abc import AsyncIterator, Awaitable, Callable

import pytest
from e2b import AsyncSandbox
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend


async def destroy(backend: E2BSandboxBackend) -> None:
    if backend.ref is not None:
        await AsyncSandbox.kill(backend.ref.id)


class TestPydanticAi(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    def anyio_backend(self) -> str:
        return "asyncio"

    @pytest.fixture(scope="class")
    async def backend(self) -> AsyncIterator[E2BSandboxBackend]:
        backend = E2BSandboxBackend()
        yield backend
        await destroy(backend)

    @pytest.fixture
    def filesystem_honors_shell_permissions(self) -> bool:
        """In E2B's protocol, file calls act as root."""
        return False

    @pytest.fixture
    def fresh_backend(self) -> Callable[[], E2BSandboxBackend]:
        return lambda: E2BSandboxBackend()

    @pytest.fixture
    def attach_backend(self) -> Callable[[object], E2BSandboxBackend]:
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self) -> Callable[[E2BSandboxBackend], Awaitable[None]]:
        return destroy
