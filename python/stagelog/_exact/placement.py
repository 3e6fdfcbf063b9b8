"""Runs a program on another device than it ran on before, and tells it what it was told then.

All its tensors live on the CPU. `stand_in` sees to that for those that it sends to a GPU. The rules compute
on the CPU too, or by way of `offload` on a GPU.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from .patches import Patches

_NAME = "the CPU, in place of a GPU"


@dataclass(frozen=True)
class Placement:
    #: What `torch.cuda.is_available` tells the program, so that it takes the path that it took when recorded.
    sees_gpu: bool
    #: The device of the rules.
    computes_on: str
    #: The program may send tensors to a GPU, and the CPU stands in for that.
    stands_in: bool = False


def answer_for_cuda(sees_gpu: bool, patches: Patches) -> None:
    """Stands in for the calls that programs make to select, wait for and measure their GPU."""
    properties = SimpleNamespace(name=_NAME, major=8, minor=0, total_memory=1 << 40, multi_processor_count=1)
    measures = ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"]
    actions = ["init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]
    answers: dict[str, Any] = {
        "is_available": sees_gpu,
        "is_bf16_supported": sees_gpu,
        "is_initialized": False,
        "is_current_stream_capturing": False,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if sees_gpu else 0,
        "current_device": 0,
        "get_device_name": _NAME,
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "memory_summary": "",
        "mem_get_info": (properties.total_memory, properties.total_memory),
        **dict.fromkeys(measures, 0),
        **dict.fromkeys(actions, None),
    }
    for name, answer in answers.items():
        patches.answer(torch.cuda, name, answer)
    patches.answer(torch.cuda.device, "__enter__", None)
    patches.answer(torch.cuda.device, "__exit__", False)
    patches.answer(torch.accelerator, "is_available", False)
