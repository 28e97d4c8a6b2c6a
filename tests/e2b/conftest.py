"""These tests run E2B's SDKs against a berm that the tests in tests/e2e have started."""

import os
import time
from collections.abc import Callable, Iterator

import httpx
import pytest
from e2b import Sandbox

# With any of these unset, an SDK would send its requests to E2B's own hosts.
for variable in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_DOMAIN"]:
    if not os.environ.get(variable, "").removeprefix("http://").startswith("127.0.0.1:"):
        raise pytest.UsageError(f"{variable} must be a loopback address. Run these tests through ops/test.")

# A web server on port 8000 that answers with the number of its visits, which is only in its memory.
SERVER = """perl -MIO::Socket::INET -e '
    $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 5) or die;
    while ($client = $listener->accept) {
        1 while <$client> =~ /\\S/;
        print $client "HTTP/1.0 200 OK\\r\\n\\r\\n", ++$visits;
        close $client;
    }'"""


@pytest.fixture
def sandbox() -> Iterator[Sandbox]:
    created = Sandbox.create(timeout=900, metadata={"suite": "berm"}, envs={"OF_SANDBOX": "one"})
    yield created
    created.kill()


def wait_until(holds: Callable[[], object]) -> None:
    """The test's timeout bounds the wait."""
    while not holds():
        time.sleep(0.05)


def visit(sandbox: Sandbox, port: int, headers: dict[str, str] | None = None) -> httpx.Response:
    """Requests `/` from a port's host name, which need not resolve."""
    return httpx.get(os.environ["E2B_API_URL"], headers={"Host": sandbox.get_host(port), **(headers or {})}, timeout=60)
