"""The table of rules, and the operators that need none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Compute = TypeVar("_Compute", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    compute: Callable[..., Any]
    #: Where no float takes part, the device's own kernel is exact.
    is_native_on_integers: bool = False
    #: The rule is written in other operators, and runs under the dispatch mode.
    is_composed: bool = False
    #: The rule takes tensors of any type, such as complex ones, and refuses what it cannot do.
    takes_any_type: bool = False


#: The rules by their operators' names, with or without the overload. The forms that work in place, write to
#: `out` or take lists are derived from the plain one.
RULES: dict[str, Rule] = {}


def rule(*names: str, **traits: bool) -> Callable[[_Compute], _Compute]:
    def register(compute: _Compute) -> _Compute:
        for name in names:
            assert name not in RULES, name
            RULES[name] = Rule(compute, **traits)
        return compute

    return register


#: These only move, pick or look at elements, or work on integers alone. So do all views.
EXACT_BY_NATURE = frozenset(
    """
    __ilshift__ __irshift__ __lshift__ __rshift__ _assert_async _assert_scalar _assert_tensor_metadata
    _conj_physical _efficientzerotensor _has_same_storage_numel _linalg_check_errors _is_all_true _is_any_true
    _local_scalar_dense _new_zeros_with_same_feature_meta _pack_padded_sequence _pin_memory _unsafe_index
    _unsafe_view alias_copy all any as_strided_copy as_strided_scatter bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor block_diag bucketize channel_shuffle clone complex
    conj_physical count_nonzero diag_embed diagonal_backward diagonal_copy diagonal_scatter embedding equal
    expand_copy eye flip gcd im2col index index_select is_pinned is_same_size is_set_to isin isinf isnan
    isneginf isposinf lcm lift_fresh_copy logical_and logical_not logical_or logical_xor masked_scatter
    masked_scatter_backward masked_select narrow_copy native_channel_shuffle new_ones new_zeros nonzero
    nonzero_static ones ones_like permute_copy pixel_shuffle pixel_unshuffle record_stream reflection_pad1d
    reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
    replication_pad3d roll rot90 searchsorted select_backward select_scatter set signbit slice_backward
    slice_scatter split_with_sizes_copy squeeze_copy t_copy take transpose_copy tril tril_indices triu
    triu_indices unbind_copy unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy view_copy zero
    zeros zeros_like
    """.split()  # noqa: SIM905
)

#: These only put a given number somewhere. The number is first rounded as every rule rounds its numbers.
PLACING_A_NUMBER = frozenset(
    "constant_pad_nd fill full full_like index_fill masked_fill new_full scalar_tensor".split()  # noqa: SIM905
)

#: These are exact on integers, and are not covered for floats.
EXACT_ON_INTEGERS = frozenset(
    "_unique bincount unique_consecutive unique_dim".split()  # noqa: SIM905
)

_ONLY_ALLOCATING = frozenset(
    """
    _to_copy copy_ empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_
    resize_as_
    """.split()  # noqa: SIM905
)


def computes(operator: Any) -> bool:
    """Says whether an operator's rule does more than to make room for a tensor, or to copy one."""
    return operator.overloadpacket.__name__ not in _ONLY_ALLOCATING
