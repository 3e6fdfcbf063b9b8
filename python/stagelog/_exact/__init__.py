"""Exact arithmetic: a dispatch mode in which each operator's result is fixed by its inputs alone.

`mode` hands each operator to one of the `rules`, which are made from the `core`. Some of what torch does
lies above its dispatcher and differs by device: `composites`, `recurrent`, `autocast`, `switches` and
`host_math` replace that. `guards` refuses what would get round the mode, and `placement` runs a program on
another device than it names. `scope` switches all of this on and off.

This module imports no torch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .refusal import NotExactError as NotExactError

#: The newest version of the arithmetic. docs/reference/arithmetic.md defines it.
VERSION = 1


@contextlib.contextmanager
def exact(version: int = VERSION) -> Iterator[None]:
    """Makes torch give the same bits on any CPU or GPU, in this thread and in those that it starts.

    Make the model inside the block too, since its random weights are part of the result. An operator that
    is not covered raises `NotExactError`.
    """
    if version != VERSION:
        raise ValueError(
            f"this stagelog has version {VERSION} of exact arithmetic, and not version {version}"
        )
    from . import scope

    with scope.entered():
        yield
