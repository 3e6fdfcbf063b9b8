"""Plants a fault in the recorded run alone. `FAULT` is not recorded, so no replay has it."""

import os
import signal
import time


def is_planted(name: str, step: int | None = None) -> bool:
    """`FAULT` has a name, or a name and a step, as in `ulp@737`."""
    return os.environ.get("FAULT") == (name if step is None else f"{name}@{step}")


def strike(step: int) -> None:
    """Ends this process, or has it wait for the test to end the whole stage."""
    if is_planted("die", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if is_planted("hang", step):
        time.sleep(600)
