"""Runs each reader on an input of the usual size and of ten times that, and prints how time and memory grow.

Usage: python benches/scaling.py STAGELOG [CASE…]
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

STAGELOG = Path(sys.argv[1]).resolve()


def stagelog(arguments: str) -> tuple[float, float]:
    """Gives seconds of processor time, which other work disturbs least, and megabytes."""
    measured = ["/usr/bin/time", "--quiet", "-f", "%U %S %M", "-o", "used", str(STAGELOG), *arguments.split()]
    ended = subprocess.run(measured, capture_output=True, env=os.environ | {"STAGELOG_KEY": "key.pem"})
    assert ended.returncode <= 1, ended.stderr
    user, system, kilobytes = map(float, Path("used").read_text().split())
    return user + system, kilobytes / 1000


def write(name: str, lines: int, line: Callable[[int], str], start: str = "") -> None:
    with open(name, "w") as file:
        file.write(start)
        file.writelines(line(number) + "\n" for number in range(lines))


def events(size: int) -> str:
    write("events", size, lambda n: json.dumps({"kind": "x.counted", "body": {"n": n}}))
    stagelog("init")
    return "append events"


def ledger(size: int) -> str:
    stagelog(events(size))
    return "verify"


def pipeline(size: int) -> str:
    write("stagelog.toml", size, lambda n: f'stage.s{n} = {{ run = "true", in = "{n}", out = "{n + 1}" }}')
    return "status"


def folder(size: int) -> str:
    Path("data").mkdir()
    for number in range(size):
        Path(f"data/{number}").write_text(str(number))
    return "record a --in data -- true"


def collection(size: int) -> str:
    stagelog(folder(size))
    return "gc --keep-within 0"


def table(size: int) -> str:
    Path("data").mkdir()
    write("data/t.txt", size, lambda n: f"{n / 10} {n // 600 % 4} {n // 900 % 3} {n % 97}.5 {n % 89}.25")
    factors = '[{ name = "a", maximum = 3 }, { name = "b", maximum = 2 }]'
    keys = f'source = "data", table = "t.txt", factors = {factors}, sensors = 2, out = "o.safetensors"'
    Path("stagelog.toml").write_text(f'stage.a = {{ kind = "episode-features", {keys} }}')
    return "run"


def benchmark(size: int) -> str:
    write("a.csv", size, lambda n: f"{n},{n + 1}", "case,ns\n")
    write("b.csv", size, lambda n: f"{n},{n + 1.01}", "case,ns\n")
    return "bench compare --first a.csv --second b.csv --output r.json --key-field case --value-field ns"


def rows(size: int) -> str:
    for name, shift in [("a.csv", 0), ("b.csv", 1e-9)]:
        Path(name).write_text("id,loss\n" + "".join(f"{n},{n / 7 + shift}\n" for n in range(size)))
    return "diff a.csv b.csv"


def values(size: int) -> str:
    for name, shift in [("a", 0), ("b", 1)]:
        Path(name).write_text(json.dumps({f"k{n}": [n, n + shift] for n in range(size)}))
    return "diff a b"


def archive(size: int) -> str:
    for name, time in [("a", 0), ("b", 1)]:
        with tarfile.open(name, "w:gz", compresslevel=1) as tar:
            for number in range(size):
                member = tarfile.TarInfo(f"{number % 100}/{number}")
                member.mtime = time
                tar.addfile(member)
    return "diff a b"


CASES: list[tuple[Callable[[int], str], int, str]] = [
    (events, 20_000, "`append`, events"),
    (ledger, 20_000, "`verify`, events"),
    (pipeline, 500, "`status`, stages"),
    (folder, 5_000, "`record`, files"),
    (collection, 5_000, "`gc`, objects"),
    (table, 400_000, "`episode-features`, rows"),
    (benchmark, 5_000, "`bench compare`, results"),
    (rows, 200_000, "`diff`, CSV rows"),
    (values, 30_000, "`diff`, JSON keys"),
    (archive, 10_000, "`diff`, tar members"),
]

print("| Work | Usual size | Time, and at 10× | Memory, and at 10× |\n|---|---|---|---|")
for prepare, usual, label in [case for case in CASES if case[0].__name__ in sys.argv[2:] or not sys.argv[2:]]:
    figures = []
    for size in [usual, 10 * usual]:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            figures.append(stagelog(prepare(size)))
    (seconds, megabytes), (more_seconds, more_megabytes) = figures
    time = f"{seconds:.2f} s, {more_seconds / max(seconds, 0.01):.1f}×"
    print(
        f"| {label} | {usual:,} | {time} | {megabytes:.0f} MB, {more_megabytes / megabytes:.1f}× |",
        flush=True,
    )
