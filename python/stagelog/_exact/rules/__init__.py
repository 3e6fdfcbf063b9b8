"""What each operator computes, in terms of the core. docs/reference/arithmetic.md says the same in words.

Invariant: a rule's bits never change. `tests/exact/vectors-1.json` holds them. A rule may be made quicker,
and operators may be added, but any other change needs a new version of the arithmetic.
"""

from . import (  # noqa: F401
    activations,
    collectives,
    convolutions,
    elementwise,
    factories,
    factorisations,
    indexing,
    losses,
    matrices,
    norms,
    optimizers,
    reductions,
    sampling,
    softmax,
    sorting,
    windows,
)
