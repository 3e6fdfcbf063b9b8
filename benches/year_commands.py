"""The commands that the benchmark of a busy year measures."""

import sys
from dataclasses import dataclass

from timing import shell


@dataclass(frozen=True)
class Command:
    # The words after `stagelog`. A name in braces stands for a value that differs from ledger to ledger.
    words: str
    # The command's name in the tables, if its words are too many for that.
    title: str = ""
    exit_code: int = 0

    @property
    def label(self) -> str:
        return self.title or f"`{self.words}`"

    @property
    def subcommand(self) -> str:
        return self.words.split()[0]


RECORD = Command("record daily --in f0 --out copy -- cp f0 copy", "`record`")
# These work on ten stages or fewer, whatever else the ledger has.
DAILY = [
    RECORD,
    Command("run"),
    Command("run s9 --force"),
    Command("status s9"),
    Command("graph"),
    Command("show s9"),
    Command("env show walk"),
    Command("log --stage s0"),
    Command("why f10"),
    Command("diff {digest} f10", "`diff` of a stored output"),
    Command("restore s9"),
    Command("append note"),
    Command("bench compare --name decode --first times.json --second times.json", "`bench compare`"),
    Command("bench history decode"),
    Command("models"),
    Command("key list"),
    Command("checkpoint"),
]
DAILY_AUDIT = Command("verify --since ../seen --keep ../seen", "`verify --since --keep`")
# The other commands refuse a spool.
TAKE_A_SPOOL = {"record", "run", "status", "show", "env", "log", "restore", "append", "bench", "models"}

# Each of these reads the whole log or all stages, on the ledger's own host or through its server.
WHOLE = [
    Command("status"),
    Command("log"),
    Command("verify"),
    Command("verify --objects"),
    Command("verify --policy ../policy.toml", "`verify --policy`"),
    Command("replay s9"),
    Command("replay walk", "`replay` of the many steps"),
    Command("replay walk --sample 2", "The same with `--sample 2`"),
    Command("reproductions"),
    Command("runs"),
    Command("diff --runs {first_run} {second_run}", "`diff --runs`"),
    Command("why f0 --reverse"),
    Command("attest s9"),
    Command("attest s9 --bom ../bom.json", "`attest s9 --bom`"),
    Command("prove f10"),
    Command("report"),
    Command("snapshot write"),
    Command("pin s9"),
]
WHOLE_ON_A_SPOOL = [Command("status"), Command("log"), Command("replay s9")]

# These are rare, or need the ledger's own folder. They run last, in this order, since some change the
# ledger for good.
RARE = [
    Command("snapshot check", exit_code=1),
    Command("export ../site", "`export`"),
    Command("verify ../site", "`verify` of that export"),
    Command("import ../site --ledger ../imported", "`import` of it"),
    Command("push ../spool0", "`push` of a spool"),
    Command("handoff receive handoff --into received", "`handoff receive`"),
    Command("profile --attach job -i job.h5", "`profile --attach`"),
    Command("witness ask --witness {witness}", "`witness ask`"),
    Command("key add ../guest.key --name guest", "`key add`"),
    Command("key revoke guest", "`key revoke`"),
    Command("retire job", "`retire`"),
    Command("repair"),
    Command("repair --objects"),
    Command("pack"),
    Command("gc --dry-run"),
    Command("gc --keep-runs 1 --keep-within 0s", "`gc`"),
    Command("store s3://lab/{prefix}", "`store`, which moves the objects to S3"),
]

# `serve` answers all that goes through a server, and the others open no ledger.
NOT_TIMED = {"serve", "init", "doctor", "schema", "completions", "man", "help"}


def check_all_are_measured() -> None:
    """Holds the lists above against `--help`."""
    listed = shell("stagelog --help").split("Commands:\n")[1].split("\n\n")[0]
    # A summary that is too long for its line goes on further to the right.
    subcommands = {line.split()[0] for line in listed.splitlines() if not line.startswith("   ")}
    measured = {command.subcommand for command in DAILY + WHOLE + RARE}
    if unmeasured := subcommands - measured - NOT_TIMED:
        sys.exit(f"the year does not measure {', '.join(sorted(unmeasured))}; add that to year_commands.py")
