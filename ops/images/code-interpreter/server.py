"""The HTTP server that E2B's code interpreter SDK talks to.

It listens only on loopback. berm's gateway checks the sandbox's token before it passes a request on.
"""

import json
import select
import socket
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from contexts import DEFAULT_CWD, LANGUAGE, Context, Contexts, RequestError

PORT = 49999
BODY_LIMIT = 64 << 20

contexts = Contexts()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.answer()

    def do_POST(self) -> None:
        self.answer()

    def do_DELETE(self) -> None:
        self.answer()

    def answer(self) -> None:
        try:
            self.route(self.read_body())
        except RequestError as error:
            self.close_connection = True
            self.respond(error.status, "text/plain; charset=utf-8", str(error))

    def route(self, body: dict[str, Any]) -> None:
        match [self.command, *self.path.split("?")[0].strip("/").split("/")]:
            case ["POST", "execute"]:
                self.execute(body)
            case ["GET", "health"]:
                self.respond_with_json("OK")
            case ["GET", "contexts"]:
                self.respond_with_json([context.describe() for context in contexts.all()])
            case ["POST", "contexts"]:
                check_language(body)
                self.respond_with_json(contexts.create(text_field(body, "cwd") or DEFAULT_CWD).describe())
            case ["POST", "contexts", context_id, "restart"]:
                contexts.find(context_id).restart()
                self.respond_with_json(None)
            case ["DELETE", "contexts", context_id]:
                contexts.remove(context_id)
                self.respond_with_json(None)
            case _:
                raise RequestError(HTTPStatus.NOT_FOUND, "No such route.")

    def read_body(self) -> dict[str, Any]:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            raise RequestError(HTTPStatus.LENGTH_REQUIRED, "The request needs a Content-Length.")
        if int(length) > BODY_LIMIT:
            raise RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body is over {BODY_LIMIT >> 20} MiB.")
        try:
            body = json.loads(self.rfile.read(int(length)) or "{}")
        except ValueError as error:
            raise RequestError(HTTPStatus.BAD_REQUEST, f"The body is not JSON: {error}") from error
        if not isinstance(body, dict):
            raise RequestError(HTTPStatus.BAD_REQUEST, "The body must be a JSON object.")
        return body

    def execute(self, body: dict[str, Any]) -> None:
        """Runs a cell, and sends each of its events as one line of JSON."""
        check_language(body)
        code = text_field(body, "code") or ""
        variables = body.get("env_vars") or {}
        if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
            raise RequestError(HTTPStatus.BAD_REQUEST, "`env_vars` must be an object of strings.")
        context_id = text_field(body, "context_id")
        context: Context = contexts.find(context_id) if context_id else contexts.default()

        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        context.execute(code, variables, self.send_event, self.has_client_left)
        self.send_chunk(b"")

    def send_event(self, event: dict[str, Any]) -> None:
        self.send_chunk(json.dumps(event).encode() + b"\n")

    def send_chunk(self, content: bytes) -> None:
        try:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(content), content))
        except OSError:
            self.close_connection = True

    def has_client_left(self) -> bool:
        is_readable, _, _ = select.select([self.connection], [], [], 0)
        try:
            return bool(is_readable) and not self.connection.recv(1, socket.MSG_PEEK)
        except OSError:
            return True

    def respond_with_json(self, value: object) -> None:
        self.respond(HTTPStatus.OK, "application/json", json.dumps(value))

    def respond(self, status: HTTPStatus, content_type: str, text: str) -> None:
        content = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def text_field(body: dict[str, Any], name: str) -> str | None:
    value = body.get(name)
    if value is None or isinstance(value, str):
        return value
    raise RequestError(HTTPStatus.BAD_REQUEST, f"`{name}` must be a string.")


def check_language(body: dict[str, Any]) -> None:
    language = (text_field(body, "language") or LANGUAGE).strip().lower()
    if language not in (LANGUAGE, "py", "python3"):
        raise RequestError(HTTPStatus.BAD_REQUEST, f"berm's code interpreter runs only Python, not {language}.")


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main() -> None:
    server = Server(("127.0.0.1", PORT), Handler)
    # The first cell then finds its kernel running.
    threading.Thread(target=contexts.default, daemon=True).start()
    server.serve_forever()


if __name__ == "__main__":
    main()
