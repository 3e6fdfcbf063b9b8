"""Prepares a 640 MB recording, checks the result, and measures that beside a NumPy script.

`recording.py STAGELOG` takes a release build, and the Python that scripts/test sets up.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ORACLES = Path(__file__).resolve().parent.parent / "tests/oracles"
ROWS = 4_200_000
PIPELINE = """
[stage.features]
kind = "episode-features"
source = "gas.zip"
factors = [{ name = "methane", maximum = 300 }, { name = "ethylene" }]
out = "gas.safetensors"

[stage.split]
kind = "split"
data = "gas.safetensors"
dataset = "gas"
out = ["split.json", "split.pt"]
"""
PEER = """
import zipfile, numpy as np
table = np.loadtxt(zipfile.ZipFile("gas.zip").open("ethylene_methane.txt"), skiprows=1)
for rows in np.split(table, np.flatnonzero(np.diff(table[:, 1:3], axis=0).any(1)) + 1):
    time = rows[:, 0]
    if time[-1] - time[0] >= 75:
        rows[time >= time[-1] - 20, 3:].mean(0) - rows[time < time[0] + 20, 3:].mean(0)
"""


def measure(*command: str) -> tuple[float, float]:
    """Seconds, and the megabytes of its largest process."""
    start = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        sys.exit(f"{command} failed")
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6


def oracle(name: str, *arguments: str) -> str:
    return subprocess.check_output([sys.executable, ORACLES / name, *arguments], text=True).strip()


def main(stagelog: Path) -> None:
    Path("stagelog.toml").write_text(PIPELINE)
    oracle("gas_zip.py", "gas.zip", str(ROWS), "100")
    peer_seconds, peer_megabytes = measure(sys.executable, "-c", PEER)
    print(f"NumPy: {peer_seconds:.1f} s, {peer_megabytes:.0f} MB")
    for backend in ["native", "torch"] if stagelog.with_name("stagelog-torch").exists() else ["native"]:
        run = [str(stagelog), "run", "--backend", backend, "--ledger", backend, "--key", "key.pem"]
        seconds, megabytes = measure(*run)
        if json.loads(oracle("split.py")) != json.loads(Path("split.json").read_text()):
            sys.exit("the split is not the rule's")
        ratios = f"{peer_seconds / seconds:.1f}× NumPy's speed, {megabytes / peer_megabytes:.2f}× its memory"
        print(f"{backend}: {seconds:.1f} s, {megabytes:.0f} MB; {ratios}; {oracle('episodes.py')}")


if __name__ == "__main__":
    program = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(program)
