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
