"""Records a command, and turns what the binary prints as JSON into dataclasses."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

from . import _binary

StrPath: TypeAlias = "str | os.PathLike[str]"


@dataclass(frozen=True)
class File:
    """A file or folder as a stage read or wrote it."""

    path: str
    #: The SHA-256 of the file, or of the folder's manifest.
    digest: str


@dataclass(frozen=True)
class Run:
    """One successful run of a stage."""

    stage: str
    id: str
    #: The index of its `stage.finished` event.
    index: int
    finished: datetime
    #: The id of the key that signed it.
    signer: str
    wall_ms: int
    outputs: tuple[File, ...]
    #: Its notes, after those of the unfinished runs that it resumed.
    notes: tuple[str, ...]
    #: The latest value of each metric, in it or in those runs.
    metrics: dict[str, float]


@dataclass(frozen=True)
class StageRun:
    """A run of a stage in the lineage of a file."""

    stage: str
    id: str
    host: str
    signer: str
    inputs: tuple[File, ...]
    outputs: tuple[File, ...]


@dataclass(frozen=True)
class Lineage:
    """Where a file came from."""

    file: File
    #: The runs that led to it, starting with the one that wrote it.
    runs: tuple[StageRun, ...]
    #: The files that those runs read, and that no stage wrote.
    sources: tuple[File, ...]


@dataclass(frozen=True)
class Verdict:
    """The signed result of one replay."""

    stage: str
    #: Such as `identical`, `spot-checked` or `diverged`.
    verdict: str
    #: The id of the run that was replayed.
    run: str
    #: Whether that run is the stage's latest success.
    latest: bool
    #: The name of the key's holder.
    signer: str
    time: datetime
    hardware: str | None


def record(
    stage: str,
    command: Sequence[StrPath],
    *,
    inputs: StrPath | Iterable[StrPath] = (),
    outputs: StrPath | Iterable[StrPath] = (),
    steps: bool | int = False,
    deterministic: bool = False,
    exact: bool = False,
    flags: Sequence[str] = (),
    ledger: StrPath | None = None,
) -> Run:
    """Runs a program with its arguments as `stagelog record` does, and returns the stage's new run.

    `flags` are any other flags of that command. The program has this process's streams. If it fails,
    `StagelogError` has its exit code.
    """
    if isinstance(command, str):
        raise TypeError('the command is a list, such as ["python", "train.py"] or ["sh", "-c", script]')
    arguments = [_binary.find(), "record", stage, *_ledger_flag(ledger), *flags]
    arguments += [f"--in={path}" for path in _paths(inputs)]
    arguments += [f"--out={path}" for path in _paths(outputs)]
    if steps:
        arguments.append(f"--steps={int(steps)}")
    if deterministic:
        arguments.append("--deterministic")
    if exact:
        arguments.append("--exact")

    exit_code = subprocess.run([*arguments, "--", *_paths(command)]).returncode
    if exit_code != 0:
        raise _binary.StagelogError(
            f"the stage {stage} has failed, with the exit code {exit_code}", exit_code
        )
    return runs(stage, ledger=ledger)[-1]


def runs(stage: str | None = None, *, ledger: StrPath | None = None) -> list[Run]:
    """Returns the successful runs of one stage, or of all. The oldest comes first. Nothing is verified."""
    stage_flag = [] if stage is None else [f"--stage={stage}"]
    lines = _binary.ask(["log", "--json", *stage_flag, *_ledger_flag(ledger)])

    found = []
    earlier_events: dict[tuple[str, str | None], list[Any]] = {}
    for line in lines.split("\n")[:-1]:
        event = json.loads(line)
        of_run = earlier_events.setdefault((event["run"], event.get("stage")), [])
        if event["kind"] == "stage.finished" and not event["asserted"]:
            inherited = []
            for unfinished in _resumed_runs(event["run"], of_run):
                inherited += earlier_events.get((unfinished, event["stage"]), [])
            found.append(_run(event, inherited + of_run))
        else:
            of_run.append(event)
    return found


def _resumed_runs(run: str, events: list[Any]) -> list[str]:
    """Returns the ids of the unfinished runs whose steps a run has inherited, the oldest first."""
    resumed: list[str] = []
    for event in events:
        if event["kind"] != "steps.recorded":
            continue
        unfinished = event["body"].get("inherited_from")
        # A job that Slurm has requeued inherits from its own run.
        if unfinished not in (None, run, *resumed):
            resumed.append(unfinished)
    return resumed


def _run(finished: Any, earlier_events: list[Any]) -> Run:
    notes = []
    metrics = {}
    for event in earlier_events:
        if event["kind"] == "x.note":
            notes.append(event["body"]["text"])
        elif event["kind"] == "x.metric":
            metrics[event["body"]["name"]] = float(event["body"]["value"])
    return Run(
        stage=finished["stage"],
        id=finished["run"],
        index=finished["index"],
        finished=_time(finished["time"]),
        signer=finished["keyid"],
        wall_ms=finished["body"]["evidence"]["wall_ms"],
        outputs=_files(finished["body"]["outputs"]),
        notes=tuple(notes),
        metrics=metrics,
    )


def lineage(path: StrPath, *, ledger: StrPath | None = None) -> Lineage:
    """Returns where a file came from, as `stagelog why` shows it."""
    graph = json.loads(_binary.ask(["why", "--json", *_ledger_flag(ledger), "--", os.fspath(path)]))
    nodes = graph["nodes"]
    stage_runs = []
    for position, node in enumerate(nodes):
        if node["type"] != "stage":
            continue
        inputs = [nodes[edge["from"]] for edge in graph["edges"] if edge["to"] == position]
        outputs = [nodes[edge["to"]] for edge in graph["edges"] if edge["from"] == position]
        stage_runs.append(
            StageRun(node["name"], node["run"], node["host"], node["signer"], _files(inputs), _files(outputs))
        )
    sources = [node for node in nodes if node.get("source")]
    return Lineage(File(graph["path"], graph["digest"]), tuple(stage_runs), _files(sources))


def verdicts(stage: str | None = None, *, ledger: StrPath | None = None) -> list[Verdict]:
    """Verifies the ledger, and returns the verdicts on one stage, or on all. The oldest comes first."""
    stages = [] if stage is None else ["--", stage]
    listing = json.loads(_binary.ask(["reproductions", "--json", *_ledger_flag(ledger), *stages]))
    return [
        Verdict(
            stage=signed["stage"],
            verdict=signed["verdict"],
            run=signed["of"]["run"],
            latest=signed["latest"],
            signer=signed["signer"],
            time=_time(signed["time"]),
            hardware=signed["hardware"],
        )
        for signed in listing["reproductions"]
    ]


def _ledger_flag(ledger: StrPath | None) -> list[str]:
    return [] if ledger is None else [f"--ledger={os.fspath(ledger)}"]


def _paths(given: StrPath | Iterable[StrPath]) -> list[str]:
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    return [os.fspath(path) for path in given]


def _files(described: list[Any]) -> tuple[File, ...]:
    """Returns the files among some parts of the binary's JSON. A lineage also has images, with no path."""
    return tuple(File(one["path"], one["digest"]) for one in described if "path" in one)


def _time(text: str) -> datetime:
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S.%f%z")
