"""Answers the questions that a launcher asks about its GPU, for as long as a case runs."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernellib.audit.model.devices import DEVICES
from kernellib.ops._launch.card import played_card
from kernellib.stepping.errors import SteppingError

DEVICE = torch.device("cuda", 0)
CUTE_MESSAGE = (
    "The case launches a CuTe DSL kernel, and only Triton has an interpreter. "
    "kernellib.audit.trace gives the addresses of its threads."
)
_H200 = DEVICES["sm_90"]
# These must see the tensors where they really are.
_INSIDERS = ("torch.", "triton.", "kernellib.ops.", "kernellib.audit.", "kernellib.workbench.")


@dataclass(frozen=True, eq=False)
class _Properties:
    name: str = _H200.name
    major: int = _H200.capability[0]
    minor: int = _H200.capability[1]
    total_memory: int = _H200.memory_gib * 2**30
    multi_processor_count: int = _H200.n_multiprocessors
    shared_memory_per_block_optin: int = _H200.shared_memory_bytes
    shared_memory_per_multiprocessor: int = _H200.shared_memory_bytes + 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65_536
    warp_size: int = 32


_PROPERTIES = _Properties()
_ANSWERS = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _H200.name,
    "get_device_capability": _H200.capability,
    "get_device_properties": _PROPERTIES,
    "current_stream": SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
    "is_current_stream_capturing": False,
    "synchronize": None,
    "set_device": None,
    "empty_cache": None,
}
_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_active_torch_device=lambda: DEVICE,
    utils=SimpleNamespace(
        get_device_properties=lambda index: {
            "max_shared_mem": _H200.shared_memory_bytes,
            "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
            "multiprocessor_count": _H200.n_multiprocessors,
            "warpSize": _PROPERTIES.warp_size,
        }
    ),
)


def is_the_case() -> bool:
    """Whether the code that called into this package is the case's own, which is to believe that it has a GPU."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("kernellib.stepping."):
        frame = frame.f_back
    return played_card.get() is not None and not f"{frame.f_globals.get('__name__')}.".startswith(_INSIDERS)


@contextmanager
def playing_the_card() -> Iterator[None]:
    with ExitStack() as patches:
        # Plans are cached by card, so with a new one each run sees the constants as they are now.
        patches.callback(played_card.reset, played_card.set(_Properties()))
        for name, answer in _ANSWERS.items():
            patches.enter_context(patch.object(torch.cuda, name, _answering(getattr(torch.cuda, name), answer)))
        patches.enter_context(patch.object(torch.cuda, "device", _standing_in(torch.cuda.device, nullcontext)))
        patches.enter_context(patch.object(torch, "Generator", _standing_in(torch.Generator, torch.Generator)))
        patches.enter_context(patch.object(triton.runtime.driver, "_active", _DRIVER))
        if dsl := sys.modules.get("cutlass.base_dsl.dsl"):
            # On a machine with a GPU, it would launch its kernel on the CPU's addresses.
            patches.enter_context(patch.object(dsl.BaseDSL, "_func", _refuse_cute))
        try:
            yield
        except SteppingError:
            raise
        except Exception as error:
            # A kernel that was compiled already, or imported within the case, complains of the tensors' device.
            files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            if any("tvm_ffi" in file or "/cutlass/" in file for file in files):
                raise SteppingError(CUTE_MESSAGE) from error
            raise


def _answering(real: Callable[..., Any], answer: object) -> Callable[..., Any]:
    return lambda *arguments, **keywords: answer if is_the_case() else real(*arguments, **keywords)


def _standing_in(real: type, make: Callable[[], object]) -> type:
    """A class that drops the device which the case gives it, and that `isinstance` still takes for the real one."""

    class StandIn(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return make() if is_the_case() else real(*arguments, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return StandIn(real.__name__, (), {})


def _refuse_cute(*arguments: object, **keywords: object) -> None:
    raise SteppingError(CUTE_MESSAGE)
