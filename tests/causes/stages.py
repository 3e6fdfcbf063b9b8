"""Small stages, by name."""

import json
import os
import sys
import time
from pathlib import Path


def generator() -> None:
    import numpy as np

    np.save("generator.npy", np.random.default_rng().random(100))


def seeded() -> None:
    import numpy as np

    np.save("seeded.npy", np.random.default_rng(7).random(100))


def product() -> None:
    import numpy as np

    matrix = np.random.default_rng(7).random((200, 200))
    np.save("product.npy", matrix @ matrix.T @ matrix)


def weights() -> None:
    import numpy as np
    from safetensors.numpy import save_file

    values = np.random.default_rng(7).random((1000, 1000), dtype=np.float32)
    if os.environ.get("OMP_NUM_THREADS") == "1":
        values[123, 456] = np.nextafter(values[123, 456], np.float32(2))
    save_file({"bias": values[0].copy(), "weight": values}, "weights.safetensors")


def labels() -> None:
    Path("labels.json").write_text(
        json.dumps(list({"cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay", "kite"}))
    )


def config() -> None:
    Path("config.json").write_text(json.dumps({"epochs": 3, "data": os.path.abspath("data")}))


def metrics() -> None:
    Path("metrics.json").write_text(json.dumps({"loss": 0.25, "at": time.time()}))


def trainer() -> None:
    start = time.time()
    loss = sum(1 / step for step in range(1, 1000))
    runtime = time.time() - start
    figures = {"loss": loss, "samples_per_second": round(1000 / runtime, 3)}
    Path("trainer.json").write_text(json.dumps(figures))


def threaded_timing() -> None:
    start = time.perf_counter()
    # As threads do that wait for each other, this reads the clock more often in some runs than in others.
    for _ in range(100 + os.getpid() % 251):
        time.monotonic()
    Path("timing.json").write_text(json.dumps({"rate": 1000 / (time.perf_counter() - start)}))


def time_seeded() -> None:
    import random

    Path("drawn.json").write_text(json.dumps({"score": random.Random(int(time.time())).random()}))


def time_limited() -> None:
    end = time.monotonic() + 0.02
    steps = 1
    while time.monotonic() < end:
        steps += 1
    Path("best.json").write_text(json.dumps({"accuracy": 1 - 0.5 / steps}))


def queue() -> None:
    import random

    Path("queue.json").write_text(json.dumps({"wait_time": random.random(), "made": time.time()}))


def patient() -> None:
    """Waits in ways that a clock which ticks in steps could make endless, or cut short."""
    import select
    import threading

    end = time.time() + 0.01
    while time.time() < end:
        time.sleep(0.002)
    select.select([], [], [], 0.002)
    has_timed_out = not threading.Event().wait(0.002)
    done = threading.Event()
    threading.Timer(0.01, done.set).start()
    Path("patient.txt").write_text(f"{has_timed_out} {done.wait(3600)}")


def dates() -> None:
    Path("dates.csv").write_text(
        f"id,seen\n1,{time.strftime('%Y-%m-%d %H:%M', time.localtime(1_700_000_000))}\n"
    )


def imported() -> None:
    import helper

    Path("imported.txt").write_text(str(helper.ANSWER))


def optional() -> None:
    try:
        from scale import SCALE
    except ImportError:
        SCALE = 1
    Path("optional.txt").write_text(str(SCALE))


for name in sys.argv[1:]:
    globals()[name]()
