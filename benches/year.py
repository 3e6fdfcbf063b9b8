"""Measures every command on the ledger of a busy year, and on a tenth of it: `scripts/bench busy-year`."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from timing import Cost, duration, once, seconds_of, shell

STAGE_NAMES = 5_000
RUNS = 200_000
PIPELINE_STAGES = 2_000
FOLDER_FILES = 200_000
STAGE_EVENTS = 100_000
STEPS = 1_000_000

ROUNDS = 21
RECORD = "record daily --in f0 --out copy -- cp f0 copy"
# These work on ten stages, whatever else the ledger has.
DAILY = [
    RECORD,
    "run",
    "run s9 --force",
    "status s9",
    "show s9",
    "log --stage s0",
    "why f10",
    "restore s9",
    "append note",
]
# Each of these reads the whole log or all stages.
WHOLE = [
    "status",
    "log",
    "verify",
    "verify --objects",
    "replay s9",
    "runs",
    "why f0 --reverse",
    "attest s9",
    "attest s9 --bom ../bom.json",
    "verify --policy ../policy.toml",
    "prove f10",
    "report",
    "export ../site",
    "gc --dry-run",
    "pack",
]
POLICY = """
keys.founder = "founder.key"
stage."*".signers = ["founder"]
"""


@dataclass
class Size:
    """One of the two ledgers. It has one part in `parts` of a year."""

    parts: int

    @contextmanager
    def entered(self) -> Iterator[None]:
        home = Path.cwd()
        project = home / str(self.parts) / "project"
        project.mkdir(parents=True, exist_ok=True)
        os.chdir(project)
        try:
            yield
        finally:
            os.chdir(home)


TENTH, YEAR = Size(10), Size(1)
Costs = dict[str, Cost]


def chain(prefix: str, stages: int) -> str:
    """A pipeline in which each stage copies what the one before it wrote."""
    stage = 'stage.{prefix}{n} = {{ run = "cp f{n} f{m}", in = "f{n}", out = "f{m}" }}\n'
    return "".join(stage.format(prefix=prefix, n=n, m=n + 1) for n in range(stages))


def live_through(size: Size) -> Costs:
    """Makes the ledger in the working folder, and returns what its large parts cost."""
    Path("stagelog.toml").write_text(chain("s", 10))
    Path("note").write_text('{"kind":"x.note","body":1}\n')
    shell(f"echo 1 > f0; stagelog {RECORD}; stagelog replay daily")
    counts = " ".join(str(count // size.parts) for count in [STAGE_NAMES, RUNS, STAGE_EVENTS])
    shell(f"gauge year .stagelog $STAGELOG_KEY {counts}; rm -r .stagelog/index")
    costs = {"the index, made anew": once("stagelog status daily")}

    Path("large").mkdir()
    Path("large/stagelog.toml").write_text(chain("large", PIPELINE_STAGES // size.parts))
    Path("large/f0").write_text("2\n")
    costs["`run` of the large pipeline"] = once("stagelog run -f large/stagelog.toml")
    costs["the same with nothing to do"] = once("stagelog run -f large/stagelog.toml")

    for number in range(FOLDER_FILES // size.parts):
        if number % 1000 == 0:
            Path(f"files/{number // 1000}").mkdir(parents=True)
        # Each file has the bytes of one old run's output. So this stage descends from all of them, and a
        # policy must judge every run.
        Path(f"files/{number // 1000}/{number}").write_text(str(number))
    costs["`record` of the large folder"] = once("stagelog record files --in files -- true")
    costs["`status` of the long stage"] = once("stagelog status long")

    shell("cp $BENCHES/training/long_walk.py .")
    walk = f"--in long_walk.py --out place -- {sys.executable} long_walk.py {STEPS // size.parts}"
    costs["`record` of the many steps"] = once(f"stagelog record walk --steps {walk}")
    costs["`status` of those"] = once("stagelog status walk")

    Path("../policy.toml").write_text(POLICY)
    shell("stagelog key show > ../founder.key; stagelog run")
    costs["the first `why`"] = once("stagelog why f10")
    for command in WHOLE:
        costs[f"`{command.split(' ../')[0]}`"] = once(f"stagelog {command}")
    costs["`replay` of the many steps"] = once("stagelog replay walk")
    costs["the same with `--sample 2`"] = once("stagelog replay walk --sample 2")
    shell("stagelog run s9 --force")
    events = shell("stagelog log --json --stage s9 --kind stage.finished").splitlines()
    first, second = (json.loads(event)["run"] for event in events)
    costs["`diff --runs`"] = once(f"stagelog diff --runs {first} {second}")
    shell("rm -r ../site; stagelog verify --keep ../seen; sync -f .")
    return costs


def side_by_side(commands: dict[int, str]) -> list[float]:
    """Returns the median time on each ledger. The two take turns, so that noise falls on both alike."""
    times: dict[int, list[float]] = {TENTH.parts: [], YEAR.parts: []}
    for _ in range(ROUNDS):
        for size in TENTH, YEAR:
            with size.entered():
                times[size.parts].append(seconds_of(f"stagelog {commands[size.parts]}", 0))
    return [statistics.median(times[size.parts]) for size in (TENTH, YEAR)]


def daily_cell(command: str, flags: dict[int, str]) -> str:
    tenth, year = side_by_side({parts: f"{flag} {command}" for parts, flag in flags.items()})
    return f"{duration(year)}, {year / tenth:.2f}×"


@contextmanager
def server(size: Size) -> Iterator[str]:
    """Yields the URL of a server, which is killed afterwards."""
    with size.entered():
        command = ["stagelog", "serve", "--listen", "127.0.0.1:0"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        assert process.stdout
        yield process.stdout.readline().strip()
    finally:
        process.kill()
        process.wait()


def parts_of_largest_mirror(state: Path) -> str:
    def megabytes(folder: Path) -> float:
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6

    mirror = max((state / "stagelog").iterdir(), key=megabytes)
    return ", ".join(
        f"{megabytes(mirror / part):,.0f} MB of {part}" for part in ["journal", "index", "lineage"]
    )


def busy_year() -> None:
    costs = {}
    for size in TENTH, YEAR:
        with size.entered():
            costs[size.parts] = live_through(size)

    def on_both(name: str, command: dict[int, str]) -> None:
        for size in TENTH, YEAR:
            with size.entered():
                costs[size.parts][name] = once(f"stagelog {command[size.parts]}")

    def alike(text: str) -> dict[int, str]:
        return {TENTH.parts: text, YEAR.parts: text}

    cells = {command: [daily_cell(command, alike(""))] for command in DAILY}
    audit = daily_cell("verify --since ../seen --keep ../seen", alike(""))
    notes = []
    with server(TENTH) as tenth_url, server(YEAR) as year_url:
        urls = {TENTH.parts: f"--ledger {tenth_url}", YEAR.parts: f"--ledger {year_url}"}
        for extent in "whole", "recent":
            state = Path.cwd() / extent
            os.environ.update(STAGELOG_MIRROR=extent, XDG_STATE_HOME=str(state))
            first_command = {parts: f"{flag} why f10" for parts, flag in urls.items()}
            on_both(f"a new client's `{extent}` mirror, and its first `why`", first_command)
            for command in DAILY:
                cells[command].append(daily_cell(command, urls))
            on_both(
                f"`verify` through a `{extent}` mirror",
                {parts: f"{flag} verify" for parts, flag in urls.items()},
            )
            notes.append(f"The `{extent}` mirror of the year has {parts_of_largest_mirror(state)}.")
    on_both("the first command after the server is killed", alike("status s9"))
    for command in DAILY:
        # A spool holds one job's events, so each command starts a new one. `why` does not read a spool.
        spool = f"--spool ../spool{DAILY.index(command)}"
        cells[command].append("" if command.startswith("why") else daily_cell(command, alike(spool)))
    on_both("`push` of a spool", alike("push ../spool0"))

    with YEAR.entered():
        events = json.loads(shell("stagelog verify --json --since ../seen"))["events"]
    print(f"\nThe year has {events:,} events.", *notes)
    print("\n| Command | Local | Through a server | With a `recent` mirror | With a spool |")
    print("|---|---|---|---|---|")
    for command, row in cells.items():
        print(f"| `{'record' if command == RECORD else command}` | {' | '.join(row)} |")
    print(f"| `verify --since --keep` | {audit} | | | |")
    print("\n| Work | A tenth | The year | Time at ten times the size |\n|---|---|---|---|")
    for name, year in costs[YEAR.parts].items():
        tenth = costs[TENTH.parts][name]
        both = " | ".join(f"{duration(cost.seconds)}, {cost.megabytes:,.0f} MB" for cost in (tenth, year))
        print(f"| {name} | {both} | {year.seconds / tenth.seconds:.1f}× |")
