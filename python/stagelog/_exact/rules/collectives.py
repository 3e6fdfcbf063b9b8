"""What the ranks of a distributed training send to each other."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.rounding import canonical
from ..refusal import refuse
from .reductions import mean, total
from .sorting import largest, smallest
from .table import rule

#: These only move tensors between ranks, or mark a place for the profiler.
MOVING_ONLY = frozenset(
    """
    c10d::_allgather_base_ c10d::allgather_ c10d::allgather_coalesced_ c10d::allgather_into_tensor_coalesced_
    c10d::alltoall_ c10d::alltoall_base_ c10d::barrier c10d::broadcast_ c10d::gather_ c10d::monitored_barrier_
    c10d::recv_ c10d::recv_any_source_ c10d::scatter_ c10d::send profiler::_record_function_enter
    profiler::_record_function_enter_new profiler::_record_function_exit
    """.split()  # noqa: SIM905
)

#: By their numbers in `torch.distributed.ReduceOp`.
_REDUCTIONS: dict[int, Any] = {0: total, 1: mean, 3: smallest, 4: largest}


@rule("c10d::allreduce_", is_native_on_integers=True)
def reduce_on_all_ranks(
    tensors: list[Tensor], group: Any, reduction: Any, _sparse_indices: Any, *others: Any
) -> Any:
    """A backend adds in an order of its own. So each rank gathers all terms, and takes their exact sum."""
    if reduction.op() not in _REDUCTIONS:
        refuse("an all_reduce that is no sum, mean, minimum or maximum")
    ranks = torch.distributed.ProcessGroup.unbox(group)
    for tensor in tensors:
        terms = tensor.new_empty([ranks.size(), *tensor.shape])
        ranks.allgather([list(terms.unbind())], [tensor.contiguous()]).wait()
        canonical(tensor.copy_(_REDUCTIONS[reduction.op()](terms, [0])))
    # The caller waits for a collective that yields these tensors. This one sends what each rank has already.
    return torch.ops.c10d.broadcast_.default(tensors, group, 0, 0, *others)
