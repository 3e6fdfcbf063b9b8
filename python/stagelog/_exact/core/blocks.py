"""Works through large tensors in blocks, so that float64 temporaries stay small and in the cache.

No result depends on the size of a block: an element or a row is computed alike in any block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .rounding import HALVES, canonical, narrow

Block = tuple[slice, ...]

#: A GPU needs far larger blocks than a CPU to be kept busy.
BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}


def block_elements(device: torch.device) -> int:
    return BLOCK_ELEMENTS[device.type]


def blocks_of(shape: Sequence[int], most_elements: int) -> Iterator[Block]:
    """Cuts a shape into blocks, each of which is one stretch in row-major order."""
    most_elements = max(most_elements, 1)
    if math.prod(shape) <= most_elements:
        yield tuple(slice(0, size) for size in shape)
        return
    cut_axis = 0
    while math.prod(shape[cut_axis + 1 :]) > most_elements:
        cut_axis += 1
    size = shape[cut_axis]
    longest = most_elements // math.prod(shape[cut_axis + 1 :])
    length = math.ceil(size / math.ceil(size / longest))
    whole_axes = [slice(0, later) for later in shape[cut_axis + 1 :]]
    for outer in itertools.product(*map(range, shape[:cut_axis])):
        for start in range(0, size, length):
            cut = slice(start, min(start + length, size))
            yield (*(slice(place, place + 1) for place in outer), cut, *whole_axes)


def part_of(tensor: Tensor, block: Block) -> Tensor:
    """Returns a tensor's share of a block. An axis of size 1 is broadcast, and so belongs to every block."""
    for axis, stretch in enumerate(block):
        length = stretch.stop - stretch.start
        if tensor.dim() > axis and tensor.shape[axis] not in (1, length):
            tensor = tensor.narrow(axis, stretch.start, length)
    return tensor


def fill_in_blocks(
    outputs: Sequence[Tensor],
    formula: Callable[..., Any],
    operands: Sequence[Any],
    row_axes: int,
    dtype: torch.dtype = torch.float64,
) -> None:
    """Rounds into `outputs` what `formula` makes of the operands, which it is given in `dtype`.

    The first `row_axes` axes are cut into blocks, and a row is never cut. An operand that is no float tensor
    is not converted. The formula must not write to its operands.
    """
    tensors = [tensor for tensor in [*outputs, *operands] if isinstance(tensor, Tensor)]
    rows = outputs[0].shape[:row_axes]
    row_length = max(math.prod(tensor.shape[row_axes:]) for tensor in tensors)
    for block in blocks_of(rows, block_elements(outputs[0].device) // max(row_length, 1)):
        results = formula(*[_operand_in(block, operand, dtype) for operand in operands])
        if isinstance(results, Tensor):
            results = [results]
        for output, result in zip(outputs, results, strict=True):
            if output.dtype in HALVES:
                result = narrow(result, torch.float32)
            canonical(part_of(output, block).copy_(result))


def _operand_in(block: Block, operand: Any, dtype: torch.dtype) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    part = part_of(operand, block)
    if not part.is_floating_point():
        return part
    return part.to(dtype, memory_format=torch.contiguous_format)
