"""Writes a zipped recording with the quirks of UCI's gas sensor files: `gas_zip.py ZIP ROWS ROWS_A_SECOND`.

The header has commas, and fewer names than there are columns. Columns are padded with spaces, time
repeats in one row of 40, and early readings are negative. A row takes 153 bytes.
"""

import random
import sys
import zipfile
from collections.abc import Iterator
from itertools import islice

HEADER = "Time (seconds), Methane conc (ppm), Ethylene conc (ppm), sensor readings (16 channels)\r\n"
ROW = "%-8.2f %-6.2f %-6.2f " + "%-7.2f " * 16 + "\r\n"
# Each has values on its thresholds, and just above them.
METHANE = [0, 66.67, 75, 75.01, 150, 150.01, 300]
ETHYLENE = [0, 0.01, 5, 8.33, 10, 20]


def rows(rate: int) -> Iterator[str]:
    generator, tick = random.Random(rate), 0
    while True:
        methane, ethylene = generator.choice(METHANE), generator.choice(ETHYLENE)
        # Some last just about 75 s, and some have a single row.
        ticks = generator.choice(
            [1, 30 * rate, 75 * rate, 75 * rate + 1, *range(80 * rate, 120 * rate, 5 * rate)]
        )
        for _ in range(ticks):
            time = (tick - (tick > 0 and generator.random() < 0.025)) / rate
            level = min(time * 20 - 60, 1500) + methane * 9 + ethylene * 70
            yield ROW % (
                time,
                methane,
                ethylene,
                *(level + sensor * 99 * generator.random() for sensor in range(16)),
            )
            tick += 1


def main(path: str, count: int, rate: int) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("ethylene_methane.txt", "w") as member,
    ):
        member.write(HEADER.encode())
        lines = islice(rows(rate), count)
        while chunk := "".join(islice(lines, 10_000)):
            member.write(chunk.encode())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
