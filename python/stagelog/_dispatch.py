"""Has torch hand each operator to a function of ours, just before its kernel runs.

A `TorchDispatchMode` is the usual way to do that. But while one is active, torch takes other paths through
`prod`, `cumprod`, `svdvals` and more, and those give other bits. So this takes a key of the dispatcher that
torch has reserved and does not use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

#: Is given an operator, its arguments and its keywords. It must call the operator, and return the result.
Observer: TypeAlias = Callable[[Any, Any, Any], Any]

#: This key comes after autograd and autocast, so it sees just what the kernels are given.
_KEY_AFTER_AUTOGRAD = "Fake"
#: Newer versions of torch use that key themselves. This one comes before both, so it sees no casts.
_KEY_BEFORE_AUTOGRAD = "DeferredInit"
#: torch makes a parameter or another subclass from the result of these, and fails if Python has seen that.
_UNSEEN = ("detach", "alias", "lift_fresh", "empty.memory_format", "empty_strided")

_internals: Any = torch._C
_observer: Observer | None = None


def observe(observer: Observer) -> bool:
    """Shows the operators of this thread to `observer`. Returns False if this torch does not allow that."""
    global _observer
    if not _libraries():
        return False
    _observer = observer
    _internals._dispatch_tls_set_dispatch_key_included(_key(), True)
    return True


def stop_observing() -> None:
    global _observer
    _observer = None
    _internals._dispatch_tls_set_dispatch_key_included(_key(), False)


@functools.cache
def comes_before_autograd() -> bool:
    """Says whether an operator is observed before autograd has made its node."""
    return bool(
        _internals._dispatch_has_backend_fallback(_internals._parse_dispatch_key(_KEY_AFTER_AUTOGRAD))
    )


def _key_name() -> str:
    return _KEY_BEFORE_AUTOGRAD if comes_before_autograd() else _KEY_AFTER_AUTOGRAD


@functools.cache
def _key() -> Any:
    return _internals._parse_dispatch_key(_key_name())


@functools.cache
def _libraries() -> list[Any]:
    """Registers the key's kernels. Those last as long as the libraries do, so they are cached."""
    if not hasattr(torch.library.Library, "fallback") or _internals._dispatch_has_backend_fallback(_key()):
        return []
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _key_name())
    # One fallback for all operators would be simpler, but torch fails on that under a mode or a subclass.
    aten: Any = torch.library.Library("aten", "IMPL")
    for whole_name in _internals._dispatch_get_all_op_names():
        namespace, _, name = whole_name.partition("::")
        # An operator that is made of others is seen as those.
        is_composite = _internals._dispatch_has_kernel_for_dispatch_key(
            whole_name, "CompositeImplicitAutograd"
        )
        if namespace == "aten" and not is_composite and name not in _UNSEEN:
            aten.m.impl(name, _key_name(), functools.partial(_hand_over, name), False)
    return [others, aten]


def _hand_over(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    # The call has passed the overrides of `__torch_function__` once already.
    with (
        _internals._ExcludeDispatchKeyGuard(_internals.DispatchKeySet(_key())),
        _internals.DisableTorchFunction(),
    ):
        if _observer is None:
            return operator(*arguments, **keywords)
        return _observer(operator, arguments, keywords)
