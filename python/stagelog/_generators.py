"""The global random generators of Python, NumPy and torch.

A generator counts only once it has been seeded. Until then its state differs in every process, whether or
not the program uses it, and to compare that state would raise a false alarm.
"""

from __future__ import annotations

import array
import functools
import numbers
import random
import sys
from typing import Any

UNSEEDED = "unseeded"


class Generators:
    def __init__(self, given_seed: int | None, is_exact: bool) -> None:
        """Each generator gets `given_seed` when its library is imported, unless that is None."""
        self._given_seed = given_seed
        #: Exact arithmetic draws from the CPU's generator alone.
        self._uses_cuda_generator = not is_exact
        #: The latest seed of Python's and NumPy's generators, in words.
        self._seeds: dict[str, str] = {}
        #: The seed that torch drew for itself.
        self._drawn_torch_seed: int | None = None

    def watch_python(self) -> None:
        self._watch_seeding("python", random)

    def watch_numpy(self) -> None:
        self._watch_seeding("numpy", sys.modules["numpy.random"])

    def watch_torch(self) -> None:
        torch = sys.modules["torch"]
        self._drawn_torch_seed = torch.initial_seed()
        if self._given_seed is not None:
            torch.manual_seed(self._given_seed)

    def _watch_seeding(self, name: str, module: Any) -> None:
        """Neither library can be asked for its seed, so its function `seed` is wrapped."""
        seed_generator = module.seed

        @functools.wraps(seed_generator)
        def seed_and_note(*arguments: Any, **keywords: Any) -> None:
            seed_generator(*arguments, **keywords)
            seed = next(iter([*arguments, *keywords.values()]), None)
            if seed is None:
                self._seeds.pop(name, None)
            else:
                # Any other seed may be a text that is not ours to record.
                self._seeds[name] = str(seed) if isinstance(seed, numbers.Integral) else "not an integer"

        # With this, the wrapper can be pickled, as for a data loader's `worker_init_fn`.
        seed_and_note.__module__ = module.__name__
        seed_and_note.__qualname__ = "seed"
        module.seed = seed_and_note
        if self._given_seed is not None:
            module.seed(self._given_seed)

    def _is_torch_seeded(self) -> bool:
        if self._drawn_torch_seed is None:
            return False
        return bool(sys.modules["torch"].initial_seed() != self._drawn_torch_seed)

    def seeds(self) -> dict[str, str]:
        torch_seed = str(sys.modules["torch"].initial_seed()) if self._is_torch_seeded() else UNSEEDED
        return {"python": UNSEEDED, "numpy": UNSEEDED, "torch": torch_seed, **self._seeds}

    def states(self) -> dict[str, Any]:
        """Returns the state of each generator that was seeded."""
        states: dict[str, Any] = {}
        if "python" in self._seeds:
            version, words, spare_normal = random.getstate()
            states["python"] = (version, array.array("I", words).tobytes(), spare_normal)
        if "numpy" in self._seeds:
            states["numpy"] = sys.modules["numpy.random"].get_state()
        if self._is_torch_seeded():
            torch = sys.modules["torch"]
            states["torch"] = torch.get_rng_state()
            if self._uses_cuda_generator and torch.cuda.is_initialized():
                states["cuda"] = torch.cuda.get_rng_state()
        return states

    def restore(self, states: dict[str, Any]) -> None:
        if "python" in states:
            version, words, spare_normal = states["python"]
            random.setstate((version, tuple(array.array("I", words)), spare_normal))
            self._seeds.setdefault("python", "restored")
        if "numpy" in states:
            import numpy.random

            numpy.random.set_state(states["numpy"])
            self._seeds.setdefault("numpy", "restored")
        if "torch" in states:
            sys.modules["torch"].set_rng_state(states["torch"])
        if "cuda" in states:
            sys.modules["torch"].cuda.set_rng_state(states["cuda"])
