"""Notes each operator of one step: digests of what it read and wrote, and where the program called it.

The list only explains a difference that the digests of a step have shown. It never decides a verdict.
"""

from __future__ import annotations

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from . import _dispatch, _tensors

#: A program that never steps must not stay slow, so the list is given up past either of these.
_MOST_OPERATORS = 100_000
_MOST_HASHED_BYTES = 32 << 30
_DIGEST_CHARS = 16

#: These leave memory as they find it, which differs from run to run.
_UNINITIALISING = ("empty", "new_empty", "resize_", "resize_as_", "set_")
#: These never read the values of their first argument, which may be uninitialised.
_OVERWRITING = {
    *("copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_"),
    *("cauchy_", "geometric_", "log_normal_", "_foreach_copy_", "_foreach_zero_"),
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_zeros", "new_ones", "new_full"),
}
#: Operators with these words in their names also return work space that they do not wholly write.
_WITH_WORK_SPACE = ("rnn", "attention", "cudnn")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), os.path.dirname(__file__))


class OperatorWatch:
    """Calls each operator just as the program has asked, and takes notes on the side."""

    def __init__(self) -> None:
        #: This is None once the list has been given up.
        self._operators: list[dict[str, Any]] | None = []
        self.is_paused = False
        self.is_in_optimizer = False
        #: The position of the operator that last wrote to each storage.
        self._writers: dict[StorageWeakRef, int] = {}
        self._work_spaces: set[StorageWeakRef] = set()
        self._callers = _Callers()
        self._hashed_bytes = 0

    def begin(self) -> None:
        if not _dispatch.observe(self._observe):
            self._operators = None

    def end(self) -> list[dict[str, Any]] | None:
        """Stops watching, and returns the list if it is whole."""
        operators = self._operators
        self._operators = None
        _dispatch.stop_observing()
        return operators

    def _observe(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._operators is None or self.is_paused or _is_capturing_graph():
            return func(*args, **kwargs)
        caller = self._callers.find()
        name = func.overloadpacket.__name__
        if func.is_view or name.startswith(_UNINITIALISING):
            return func(*args, **kwargs)

        read, written = _sort_arguments(func, args, kwargs)
        inputs = [self._describe_input(tensor) for tensor in _tensors_in(read)]
        settings = repr([value for value in _leaves(read) if isinstance(value, int | float | complex | str)])
        result = func(*args, **kwargs)

        outputs = {id(tensor): tensor for tensor in _tensors_in([result, written])}
        if outputs:
            note = {
                "name": f"{func.namespace}.{name}",
                **caller,
                "random": torch.Tag.nondeterministic_seeded in func.tags,
                "updates": self.is_in_optimizer,
                "inputs": inputs,
                "settings": _short(settings.encode()),
                "outputs": self._digest_outputs(name, list(outputs.values()), len(self._operators)),
            }
            self._operators.append(note)
        self._hashed_bytes += sum(tensor.nbytes for tensor in _tensors_in([read, result, written]))
        if len(self._operators) > _MOST_OPERATORS or self._hashed_bytes > _MOST_HASHED_BYTES:
            self._operators = None
        return result

    def _describe_input(self, tensor: torch.Tensor) -> dict[str, Any]:
        storage = StorageWeakRef(tensor.untyped_storage())
        if storage in self._work_spaces:
            return {"digest": "", "writer": None}
        return {"digest": _short(_tensors.bytes_of(tensor)), "writer": self._writers.get(storage)}

    def _digest_outputs(self, name: str, outputs: list[torch.Tensor], position: int) -> str:
        digests = []
        for tensor in outputs:
            storage = StorageWeakRef(tensor.untyped_storage())
            self._writers[storage] = position
            if not tensor.is_floating_point() and any(word in name for word in _WITH_WORK_SPACE):
                self._work_spaces.add(storage)
            else:
                digests.append(_tensors.digest(tensor))
        return _short(b"".join(digests))


def _is_capturing_graph() -> bool:
    """To read a tensor would break the recording of a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _sort_arguments(func: Any, args: Any, kwargs: Any) -> tuple[list[Any], list[Any]]:
    """Returns the arguments whose values an operator reads, and those that it writes to."""
    read = []
    written = []
    for position, declared in enumerate(func._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(declared.name)
        if declared.alias_info is not None and declared.alias_info.is_write:
            written.append(value)
        is_overwritten = position == 0 and func.overloadpacket.__name__ in _OVERWRITING
        if not is_overwritten and not declared.is_out:
            read.append(value)
    return read, written


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors in a nest of lists, apart from those that have no plain memory to read."""
    for leaf in _leaves(value):
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter):
            continue
        if (
            leaf.layout == torch.strided
            and not leaf.is_meta
            and not leaf.is_nested
            and not leaf._is_zerotensor()
            and not torch._C._functorch.is_functorch_wrapped_tensor(leaf)
            and not torch._is_functional_tensor(leaf)
        ):
            yield leaf


def _short(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_CHARS]


class _Callers:
    """Finds the module and the user's line on whose behalf an operator runs."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._user_files: dict[CodeType, str | None] = {}
        self._module_names: dict[int, dict[int, str]] = {}
        #: The caller of each forward operator, by the number of its node in the autograd graph.
        self._of_nodes: dict[int, dict[str, Any]] = {}

    def find(self) -> dict[str, Any]:
        node: Any = torch._C._current_autograd_node()
        if node is not None:
            forward = self._of_nodes.get(node._sequence_nr()) or self._from_stack()
            return {**forward, "backward": True}
        caller = self._from_stack()
        next_node = torch._C._autograd._get_sequence_nr()
        if _dispatch.comes_before_autograd():
            # If this operator gets a node, it is the next. If not, a later operator takes its place.
            self._of_nodes[next_node] = caller
        else:
            # If this operator has a node, autograd has made that just now.
            self._of_nodes.setdefault(next_node - 1, caller)
        return caller

    def _from_stack(self) -> dict[str, Any]:
        line = None
        modules = []
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is torch.nn.Module._call_impl.__code__:
                modules.append(frame.f_locals["self"])
            elif line is None and (file := self._user_file(frame.f_code)):
                line = f"{file}:{frame.f_lineno}"
            frame = frame.f_back
        module = self._name(modules[0], modules[-1]) if modules else None
        return {"module": module, "line": line, "backward": False}

    def _user_file(self, code: CodeType) -> str | None:
        """Returns the name of the file that `code` is in, or None if that belongs to a library."""
        if code not in self._user_files:
            file = code.co_filename
            if file.startswith(("<", *_LIBRARY_FOLDERS)) or "-packages/" in file:
                self._user_files[code] = None
            else:
                relative = os.path.relpath(file, self._folder)
                self._user_files[code] = os.path.basename(file) if relative.startswith("..") else relative
        return self._user_files[code]

    def _name(self, module: Any, outermost: Any) -> str:
        if id(outermost) not in self._module_names:
            self._module_names[id(outermost)] = {id(inner): name for name, inner in outermost.named_modules()}
        name = self._module_names[id(outermost)].get(id(module))
        return f"{name} ({type(module).__name__})" if name else type(module).__name__
