"""Starts the hook in each Python of a watched stage. stagelog puts this first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    """Runs the `sitecustomize` that Python would have found without this one."""
    own_position = sys.path.index(os.path.dirname(__file__))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path[own_position + 1 :])
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


try:
    # A stage may also start an old Python of the system's, for other work.
    if sys.hexversion >= 0x030A0000:
        from stagelog import _hook

        _hook.install()
finally:
    _run_hidden_sitecustomize()
