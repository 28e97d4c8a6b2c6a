"""LangChain's integration tests for a sandbox, through its adapter for E2B."""

from collections.abc import Iterator

import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


class TestLangChain(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self) -> Iterator[object]:
        with Sandbox.create(timeout=900) as created:
            yield E2BSandbox(sandbox=created)
