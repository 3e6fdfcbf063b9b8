"""Appends notes and metrics. The ledger marks them as asserted, because no replay checks them."""

from __future__ import annotations

import json
import math
from typing import Any, SupportsFloat

from . import _binary, _channel


def note(text: str) -> None:
    """Appends a text as an event of the kind `x.note`."""
    _append("x.note", {"text": str(text)})


def metric(name: str, value: SupportsFloat, step: int | None = None) -> None:
    """Appends a number as an event of the kind `x.metric`."""
    number = float(value)
    # JSON has no words for these, and a training whose loss explodes must not fail over its logging.
    body: dict[str, Any] = {"name": str(name), "value": number if math.isfinite(number) else str(number)}
    if step is not None:
        body["step"] = int(step)
    _append("x.metric", body)


def _append(kind: str, body: dict[str, Any]) -> None:
    line = json.dumps({"kind": kind, "body": body}) + "\n"
    channel = _channel.folder()
    if channel is None:
        _binary.ask(["append"], stdin=line)
        return
    # Inside a stage, the stagelog that runs it signs the line as a part of that run. A replay drops it.
    with open(channel / "notes.jsonl", "ab", buffering=0) as notes:
        notes.write(line.encode())
