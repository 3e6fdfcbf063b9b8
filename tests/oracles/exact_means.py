"""Holds a backend's means against exact integer sums, on seeded windows that are hard to add.

`exact_means.py SEED [FLAG…]` runs `stagelog run FLAG…` in a temporary folder, and prints what computed.
It needs only the standard library, so that it runs on any GPU host.
"""

import json
import math
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

UNIT = 2**1074
# Around a warp, a digit's carries, and the 65,536 values that a worker gets at once.
WIDTHS_AND_ROWS = [(1, 700), (2, 700), (3, 700), (33, 350), (1000, 70), (65_536, 2), (200_001, 7)]

Family = Callable[[random.Random, int], list[float]]


def any_double(generator: random.Random, lowest: int = -1074, highest: int = 950) -> float:
    return math.ldexp(
        generator.choice([-1, 1]) * generator.getrandbits(53), generator.randint(lowest, highest)
    )


def cancelling(generator: random.Random, width: int, lowest: int = -1074, highest: int = 971) -> list[float]:
    """Pairs cancel, though a running sum of them may overflow. What is left is far smaller."""
    pairs = [any_double(generator, lowest, highest) for _ in range((width - 1) // 2)]
    rest = [any_double(generator, highest=0) for _ in range(width - 2 * len(pairs))]
    return pairs + [-value for value in pairs] + rest


def tie(generator: random.Random, width: int) -> list[float]:
    """The sum lies half-way between two doubles, or the least bit off that."""
    big = any_double(generator, -900, 900)
    terms = [big, math.ulp(big) / 2, generator.choice([-5e-324, 0.0, -0.0, 5e-324])]
    return (terms + [0.0] * width)[:width]


def equal(generator: random.Random, width: int) -> list[float]:
    """Every bit is set, so every addition carries."""
    return [math.ldexp(generator.choice([-1, 1]) * (2**53 - 1), generator.randint(-1074, 900))] * width


FAMILIES: list[Family] = [
    lambda generator, width: [round(generator.gauss(300, 900), 2) for _ in range(width)],
    lambda generator, width: [any_double(generator) for _ in range(width)],
    lambda generator, width: [generator.randint(-(2**53), 2**53) * 5e-324 for _ in range(width)],
    lambda generator, width: cancelling(generator, width, lowest=970),
    cancelling,
    tie,
    equal,
]


def mean(values: list[float]) -> float:
    ratios = (value.as_integer_ratio() for value in values)
    # Python divides integers with one correct rounding.
    return sum(numerator * (UNIT // denominator) for numerator, denominator in ratios) / UNIT / len(values)


def window(generator: random.Random, number: int, width: int) -> list[float]:
    values = FAMILIES[number % len(FAMILIES)](generator, width)
    generator.shuffle(values)
    return values


def equal_windows(generator: random.Random, folder: Path, width: int, rows: int) -> tuple[str, list[float]]:
    windows = [window(generator, row, width) for row in range(rows)]
    folder.mkdir()
    (folder / "labels.txt").write_text("0\n" * rows)
    (folder / "S.txt").write_text("".join(" ".join(map(repr, values)) + "\n" for values in windows))
    stage = f"""kind = "window-features"
labels = "labels.txt"
factors = [{{ name = "f", levels = [0] }}]
seconds = {width}
windows = 1
sensors = [{{ name = "S", rate = 1 }}]
"""
    return stage, [mean(values) for values in windows]


def ragged_windows(generator: random.Random, path: Path) -> tuple[str, list[float]]:
    expected, lines = [], []
    for episode in range(140):
        early, late = (window(generator, episode, generator.randint(1, 900)) for _ in range(2))
        for time, values in [(200 * episode, early), (200 * episode + 100, late)]:
            lines += [f"{time} {episode} {value!r}\n" for value in values]
        expected += [mean(late), mean(late) - mean(early)]
    path.write_text("".join(lines))
    return 'kind = "episode-features"\nfactors = [{ name = "f" }]\nsensors = 1\n', expected


def read_x(path: Path) -> list[float]:
    data = path.read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    start, end = json.loads(data[8:body])["x"]["data_offsets"]
    return [value for (value,) in struct.iter_unpack("<d", data[body + start : body + end])]


def main(seed: str, flags: list[str], project: Path) -> None:
    generator = random.Random(seed)
    cases = {
        f"w{width}": equal_windows(generator, project / f"w{width}", width, rows)
        for width, rows in WIDTHS_AND_ROWS
    }
    cases["ragged"] = ragged_windows(generator, project / "ragged")
    stages = (
        f'[stage.{name}]\nsource = "{name}"\nout = "{name}.x"\n{keys}' for name, (keys, _) in cases.items()
    )
    (project / "stagelog.toml").write_text("".join(stages))

    def stagelog(*arguments: str) -> bytes:
        command = ["stagelog", "--ledger", ".stagelog", "--key", "key.pem", *arguments]
        ended = subprocess.run(command, cwd=project, stdout=subprocess.PIPE)
        return ended.stdout if ended.returncode == 0 else sys.exit(ended.returncode)

    stagelog("run", *flags)
    for name, (_, expected) in cases.items():
        for at, (ours, theirs) in enumerate(zip(expected, read_x(project / f"{name}.x"), strict=True)):
            if ours.hex() != theirs.hex():
                sys.exit(f"seed {seed}, {name}, value {at}: expected {ours.hex()}, found {theirs.hex()}")
    events = map(json.loads, stagelog("log", "--json", "--kind", "stage.started").splitlines())
    used = {"{backend} on {device}".format(**event["body"]["environment"]["arithmetic"]) for event in events}
    print(sum(len(expected) for _, expected in cases.values()), "values are exact with", *sorted(used))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], sys.argv[2:], Path(folder))
