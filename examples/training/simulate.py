"""Writes two recordings of 16 gas sensors, in the layout of UCI's files: `simulate.py FOLDER`."""

import random
import sys
from pathlib import Path

EPISODES = 800
STEP_SECONDS = 4
SENSORS = 16


def record(path: Path, maximum: float) -> None:
    generator = random.Random(path.name)
    gains = [(generator.random() * 4000 / maximum, generator.random() * 200) for _ in range(SENSORS)]
    readings, time = [0.0] * SENSORS, 0
    with path.open("w") as file:
        file.write("Time (seconds), Gas conc (ppm), Ethylene conc (ppm), sensor readings (16 channels)\n")
        for _ in range(EPISODES):
            gas = maximum * (0, 0.2, 0.4, 0.7)[int(generator.random() * 4)]
            ethylene = (0, 4, 8, 14)[int(generator.random() * 4)]
            for _ in range(18 + int(generator.random() * 14)):
                for sensor, (to_gas, to_ethylene) in enumerate(gains):
                    target = to_gas * gas + to_ethylene * ethylene
                    readings[sensor] += (target - readings[sensor]) / 4 + (generator.random() - 0.5) * 80
                file.write("".join(f"{value:10.2f}" for value in (time, gas, ethylene, *readings)) + "\n")
                time += STEP_SECONDS


folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
record(folder / "methane.txt", 300)
record(folder / "monoxide.txt", 600)
