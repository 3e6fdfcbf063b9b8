"""Makes the ledger of a busy year, and one with a tenth of each part."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from timing import Cost, once, shell
from year_commands import RECORD, Command

STAGE_NAMES = 5_000
RUNS = 200_000
PIPELINE_STAGES = 2_000
FOLDER_FILES = 200_000
STAGE_EVENTS = 100_000
STEPS = 1_000_000

POLICY = """
keys.founder = "founder.key"
stage."*".signers = ["founder"]
"""
HANDOFF = 'stage.handoff = { kind = "handoff", code = ["long_walk.py"], out = "handoff" }\n'
TIMES = '{"rows": [{"tensor_parallel_size": 1, "config": {"batch_spec": "q2k"}, "mean_time": 10}]}\n'


@dataclass
class Ledger:
    """One of the two ledgers. It has one part in `parts` of a year."""

    parts: int
    # What stands for each name in braces, in the words of a command.
    values: dict[str, str] = field(default_factory=dict)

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

    def line_of(self, command: Command, flags: str) -> str:
        return f"stagelog {flags} {command.words}".format_map(self.values)


def chain(prefix: str, stages: int) -> str:
    """A pipeline in which each stage copies what the one before it wrote."""
    stage = 'stage.{prefix}{n} = {{ run = "cp f{n} f{m}", in = "f{n}", out = "f{m}" }}\n'
    return "".join(stage.format(prefix=prefix, n=n, m=n + 1) for n in range(stages))


def live_through(ledger: Ledger) -> dict[str, Cost]:
    """Makes the ledger in the working folder, and returns what its large parts cost."""
    Path("stagelog.toml").write_text(chain("s", 10))
    shell(f"echo 1 > f0; stagelog {RECORD.words}; stagelog replay daily")
    counts = " ".join(str(count // ledger.parts) for count in [STAGE_NAMES, RUNS, STAGE_EVENTS])
    shell(f"gauge year .stagelog $STAGELOG_KEY {counts}; rm -r .stagelog/index")
    costs = {"Making the index anew": once("stagelog status daily")}

    Path("large").mkdir()
    Path("large/stagelog.toml").write_text(chain("large", PIPELINE_STAGES // ledger.parts))
    Path("large/f0").write_text("2\n")
    costs["`run` of the large pipeline"] = once("stagelog run -f large/stagelog.toml")
    costs["The same with nothing to do"] = once("stagelog run -f large/stagelog.toml")

    for number in range(FOLDER_FILES // ledger.parts):
        if number % 1000 == 0:
            Path(f"files/{number // 1000}").mkdir(parents=True)
        # Each file has the bytes of one old run's output. So this stage descends from all of them, and a
        # policy must judge every run.
        Path(f"files/{number // 1000}/{number}").write_text(str(number))
    costs["`record` of the large folder"] = once("stagelog record files --in files -- true")
    costs["`status` of the long stage"] = once("stagelog status long")

    shell("cp $BENCHES/training/long_walk.py .")
    walk = f"--in long_walk.py --out place -- {sys.executable} long_walk.py {STEPS // ledger.parts}"
    costs["`record` of the many steps"] = once(f"stagelog record walk --steps {walk}")
    costs["`status` of those"] = once("stagelog status walk")

    add_small_parts(ledger)
    costs["The first `why`"] = once("stagelog why f10")
    return costs


def add_small_parts(ledger: Ledger) -> None:
    """Makes the files and the runs that the measured commands name."""
    Path("note").write_text('{"kind":"x.note","body":1}\n')
    Path("times.json").write_text(TIMES)
    Path("handoff.toml").write_text(HANDOFF)
    Path("../policy.toml").write_text(POLICY)
    shell("""
        stagelog key show > ../founder.key
        stagelog key new --key ../guest.pem > ../guest.key
        stagelog run -f handoff.toml
        cp $BENCHES/../tests/fuzz/profiles/merged.h5 job.h5
        SLURM_JOB_ID=7 stagelog record job -- true
        stagelog run
        stagelog run s9 --force
    """)
    events = shell("stagelog log --json --stage s9 --kind stage.finished").splitlines()
    first, second = (json.loads(event) for event in events)
    ledger.values.update(
        first_run=first["run"],
        second_run=second["run"],
        digest=second["body"]["outputs"][0]["digest"],
        prefix=str(ledger.parts),
    )
