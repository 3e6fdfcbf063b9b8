"""Measures every command on the ledger of a busy year, and on a tenth of it: `scripts/bench busy-year`."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import year_commands as commands
from timing import Cost, duration, once, seconds_of, shell
from year_commands import Command
from year_ledgers import Ledger, live_through

ROUNDS = 21
TENTH, YEAR = Ledger(10), Ledger(1)
THROUGH_SERVER = "--ledger {server}"
S3_ADDRESS, S3_PORT = "127.0.0.1", 17380


@dataclass
class Growth:
    """What one work costs on each ledger."""

    tenth: Cost
    year: Cost

    def cell(self) -> str:
        ratio = self.year.seconds / self.tenth.seconds
        memory = f"{self.tenth.megabytes:,.0f} → {self.year.megabytes:,.0f} MB"
        return f"{duration(self.year.seconds)}, {ratio:.1f}×, {memory}"


@dataclass
class Table:
    headings: list[str]
    rows: dict[str, list[str]] = field(default_factory=dict)

    def add(self, label: str, cell: str) -> None:
        """Fills the next cell of a row."""
        self.rows.setdefault(label, []).append(cell)
        # The whole takes half an hour, so each figure is shown as soon as it is known.
        print(f"{label}: {cell}", file=sys.stderr)

    def print(self) -> None:
        print(f"\n| {' | '.join(self.headings)} |\n|{'---|' * len(self.headings)}")
        for label, cells in self.rows.items():
            empty_cells = [""] * (len(self.headings) - 1 - len(cells))
            print(f"| {' | '.join([label, *cells, *empty_cells])} |")


def growth_cell(command: Command, flags: str = "") -> str:
    """Runs a command once on each ledger."""
    costs = []
    for ledger in TENTH, YEAR:
        with ledger.entered():
            costs.append(once(ledger.line_of(command, flags), command.exit_code))
    return Growth(*costs).cell()


def daily_cell(command: Command, flags: str = "") -> str:
    """Takes the median time on each ledger. The two take turns, so that noise falls on both alike."""
    times: dict[int, list[float]] = {TENTH.parts: [], YEAR.parts: []}
    for _ in range(ROUNDS):
        for ledger in TENTH, YEAR:
            with ledger.entered():
                times[ledger.parts].append(seconds_of(ledger.line_of(command, flags), command.exit_code))
    tenth, year = statistics.median(times[TENTH.parts]), statistics.median(times[YEAR.parts])
    return f"{duration(year)}, {year / tenth:.2f}×"


@contextmanager
def listening(ledger: Ledger, name: str, words: str) -> Iterator[None]:
    """Runs a server of stagelog's, whose address becomes the ledger's value `name`, and then kills it."""
    with ledger.entered():
        line = shlex.split(f"stagelog {words} --listen 127.0.0.1:0")
        process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        assert process.stdout
        ledger.values[name] = process.stdout.readline().strip()
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def s3_server() -> Iterator[None]:
    """Runs the S3 server of the tests, which has the bucket `lab`."""
    script = Path(__file__).parent / "../tests/services/s3"
    folder = Path.cwd() / "s3"
    with subprocess.Popen([script, folder, S3_ADDRESS, str(S3_PORT)]) as process:
        try:
            while not (folder / "ready").exists():
                if process.poll() is not None:
                    sys.exit("the S3 server did not start")
                time.sleep(0.2)
            os.environ.update(
                AWS_ENDPOINT_URL=f"http://{S3_ADDRESS}:{S3_PORT}",
                AWS_ACCESS_KEY_ID="tester",
                AWS_SECRET_ACCESS_KEY="open-sesame-9",
            )
            yield
        finally:
            process.terminate()


def parts_of_largest_mirror(state: Path) -> str:
    def megabytes(folder: Path) -> float:
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6

    mirror = max((state / "stagelog").iterdir(), key=megabytes)
    return ", ".join(
        f"{megabytes(mirror / part):,.0f} MB of {part}" for part in ["journal", "index", "lineage"]
    )


class YearReport:
    """Each method that measures fills a column or some rows of the tables."""

    def __init__(self) -> None:
        self.daily = Table(["Command", "Local", "Through a server", "With a `recent` mirror", "With a spool"])
        self.whole = Table(["Command", "Local", "Through a server", "With a spool"])
        self.other = Table(["Work", "Local"])
        self.notes: list[str] = []

    def make_ledgers(self) -> None:
        with TENTH.entered():
            tenth = live_through(TENTH)
        with YEAR.entered():
            year = live_through(YEAR)
        for label in year:
            self.other.add(label, Growth(tenth[label], year[label]).cell())

    def measure_locally(self) -> None:
        for command in commands.WHOLE:
            self.whole.add(command.label, growth_cell(command))
        for ledger in TENTH, YEAR:
            with ledger.entered():
                shell("stagelog verify --keep ../seen; sync -f .")
        for command in [*commands.DAILY, commands.DAILY_AUDIT]:
            self.daily.add(command.label, daily_cell(command))
        with YEAR.entered():
            events = json.loads(shell("stagelog verify --json --since ../seen"))["events"]
        self.notes.append(f"The year has {events:,} events.")

    def measure_through_servers(self) -> None:
        with listening(TENTH, "server", "serve"), listening(YEAR, "server", "serve"):
            self.measure_with_mirror("whole")
            for command in commands.WHOLE:
                self.whole.add(command.label, growth_cell(command, THROUGH_SERVER))
            self.measure_with_mirror("recent")
            self.other.add(
                "`verify` through a `recent` mirror", growth_cell(Command("verify"), THROUGH_SERVER)
            )
        self.other.add("The first command after the server is killed", growth_cell(Command("status s9")))

    def measure_with_mirror(self, extent: str) -> None:
        """Starts a new client, which the commands that follow use too."""
        state = Path.cwd() / extent
        os.environ.update(STAGELOG_MIRROR=extent, XDG_STATE_HOME=str(state))
        first_why = growth_cell(Command("why f10"), THROUGH_SERVER)
        self.other.add(f"A new client's `{extent}` mirror, and its first `why`", first_why)
        shell("sync -f .")
        for command in commands.DAILY:
            self.daily.add(command.label, daily_cell(command, THROUGH_SERVER))
        self.notes.append(f"The `{extent}` mirror of the year has {parts_of_largest_mirror(state)}.")

    def measure_with_spools(self) -> None:
        for number, command in enumerate(commands.DAILY):
            if command.subcommand in commands.TAKE_A_SPOOL:
                # A spool holds one job's events, so each command starts a new one.
                self.daily.add(command.label, daily_cell(command, f"--spool ../spool{number}"))
        for command in commands.WHOLE_ON_A_SPOOL:
            self.whole.add(command.label, growth_cell(command, "--spool ../spool0"))

    def measure_rare_commands(self) -> None:
        witness = "witness serve --key ../guest.pem --name w.example --log ../founder.key --state ../witness"
        with ExitStack() as servers:
            servers.enter_context(s3_server())
            for ledger in TENTH, YEAR:
                servers.enter_context(listening(ledger, "witness", witness))
            for command in commands.RARE:
                self.other.add(command.label, growth_cell(command))

    def print(self) -> None:
        print("\n" + " ".join(self.notes))
        for table in self.daily, self.whole, self.other:
            table.print()


def busy_year() -> None:
    commands.check_all_are_measured()
    report = YearReport()
    report.make_ledgers()
    report.measure_locally()
    report.measure_through_servers()
    report.measure_with_spools()
    report.measure_rare_commands()
    report.print()
