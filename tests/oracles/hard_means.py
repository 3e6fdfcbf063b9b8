"""Writes a table that defeats plain summation, and prints the SHA-256 of its exact window means."""

import hashlib
import math
import random
import struct
import sys
from pathlib import Path


def window(width: int) -> list[float]:
    """Huge values that cancel, among small ones that decide the sum."""
    huge = [random.uniform(-1, 1) * 10.0 ** random.randint(-300, 300) for _ in range(width // 3)]
    values = huge + [-value for value in huge]
    values += [random.gauss(0, 1) for _ in range(width - len(values))]
    random.shuffle(values)
    assert sum(values) != math.fsum(values)
    return values


def main(path: str, rows: int, windows: int, width: int) -> None:
    random.seed(1)
    table = [[window(width) for _ in range(windows)] for _ in range(rows)]
    lines = (" ".join(repr(value) for part in row for value in part) for row in table)
    Path(path).write_text("\n".join(lines))
    means = [math.fsum(part) / width for row in table for part in row]
    print(hashlib.sha256(struct.pack(f"<{len(means)}d", *means)).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
