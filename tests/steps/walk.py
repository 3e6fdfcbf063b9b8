"""A loop that needs no torch, and so starts at once. It writes a log as it goes."""

import os
import random

import faults

import stagelog


class Walk:
    def __init__(self) -> None:
        self.place = 1.0 if faults.is_planted("start") else 0.0

    def state_dict(self) -> dict[str, float]:
        return {"place": self.place}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.place = state["place"]


random.seed(0)
walk = Walk()
peaks: list[int] = []
os.makedirs("out", exist_ok=True)
with open("out/log.csv", "w") as log:
    log.write("step,place\n")
    for step in stagelog.steps(1000, state={"walk": walk, "peaks": peaks}, keep_every=100):
        faults.strike(step)
        walk.place += random.gauss(0, 1) + faults.is_planted("swap", step)
        if step % 7 == 0 or faults.is_planted("list", step):
            peaks.append(step)
        log.write(f"{step},{walk.place + faults.is_planted('log', step)}\n")

with open("out/result", "w") as result:
    result.write(f"{step} {walk.place + faults.is_planted('end')} {peaks}\n")
