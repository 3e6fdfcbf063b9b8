"""Records commands in a stagelog ledger, reads that ledger, and keeps the states of a training loop.

All ledger work is done by the `stagelog` binary. This package only calls it, and holds what must run
inside your own process. It imports neither torch nor NumPy unless your program has done so.
"""

from typing import TYPE_CHECKING, Any

from ._batches import batches
from ._binary import StagelogError
from ._exact import NotExactError, exact
from ._ledger import File, Lineage, Run, StageRun, Verdict, lineage, record, runs, verdicts
from ._loop import steps
from ._notes import metric, note

if TYPE_CHECKING:
    from ._trainer import TrainerCallback as TrainerCallback

# `TrainerCallback` is left out, so that `from stagelog import *` works without transformers.
__all__ = [
    "File",
    "Lineage",
    "NotExactError",
    "Run",
    "StageRun",
    "StagelogError",
    "Verdict",
    "batches",
    "exact",
    "lineage",
    "metric",
    "note",
    "record",
    "runs",
    "steps",
    "verdicts",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # The callback derives from a class of transformers, which takes seconds to import.
        if name == "TrainerCallback":
            from ._trainer import TrainerCallback

            return TrainerCallback
        raise AttributeError(f"module 'stagelog' has no attribute {name!r}")
