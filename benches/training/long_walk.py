"""A loop of many cheap steps, which keeps a state now and then: `long_walk.py STEPS`."""

import random
import sys
from pathlib import Path

import stagelog

random.seed(0)
walk = {"place": 0.0}
for _ in stagelog.steps(int(sys.argv[1]), state={"walk": walk}, keep_every=10_000):
    walk["place"] += random.random()
Path("place").write_text(f"{walk['place']}\n")
