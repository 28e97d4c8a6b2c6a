"""Turns a kernel's messages into the events that the SDK reads."""

import re
import time
from typing import Any

Event = dict[str, Any]

# The SDK's field for each media type. `kernel_setup.py` adds the last one.
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/x-table+json": "data",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def event_of(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "error":
            return error_event(content["ename"], content["evalue"], "\n".join(content["traceback"]))
        case "execute_result" | "display_data":
            return {"type": "result", "is_main_result": kind == "execute_result", **result_fields(content["data"])}
        case _:
            return None


def error_event(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": COLOUR.sub("", traceback)}


def result_fields(data: dict[str, Any]) -> Event:
    fields = {FIELDS[media_type]: value for media_type, value in data.items() if media_type in FIELDS}
    if extra := {media_type: value for media_type, value in data.items() if media_type not in FIELDS}:
        fields["extra"] = extra
    return fields
