"""Stand-ins for `torch.cuda`: one card, on which streams and events do nothing."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch

from kernellib.audit.capture import host_reads, recording
from kernellib.audit.devices import Device

_RealGenerator = torch.Generator


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _always(value: Any) -> Any:
    return lambda *args, **kwargs: value


class _Context(nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _Event:
    __init__ = record = wait = synchronize = _nothing
    query = _always(True)
    # Benchmarks divide their time budget by this to choose a number of repeats.
    elapsed_time = _always(100.0)


class _Stream:
    cuda_stream = stream_id = device_index = priority = 0
    device = torch.device("cuda", 0)
    __init__ = __exit__ = wait_event = wait_stream = synchronize = _nothing
    query = _always(True)
    is_capturing = _always(False)
    record_event = _always(_Event())

    def __enter__(self) -> Self:
        return self


class _Graph:
    __init__ = capture_begin = capture_end = reset = pool = _nothing

    def replay(self) -> None:
        reason = "A CUDA graph is replayed, and its tensors may have changed since it was captured."
        recording.current().gap(reason, covered="its launches as they were captured")


class _AnyGenerator(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _RealGenerator)


class _Generator(_RealGenerator, metaclass=_AnyGenerator):
    """Samples are drawn on the CPU, whatever the device."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _RealGenerator()


def _typed_constructor(dtype: torch.dtype) -> type:
    def build(cls: type, *args: Any, device: Any = None) -> torch.Tensor:
        if all(isinstance(size, int) for size in args):
            return torch.empty(args or (0,), dtype=dtype, device="cuda")
        return torch.tensor(args[0], dtype=dtype, device="cuda")

    return type("", (), {"__new__": build, "dtype": dtype, "__module__": "torch.cuda"})


def install(device: Device) -> None:
    memory_bytes = device.memory_gib * 2**30
    properties = SimpleNamespace(
        name=device.name,
        major=device.capability[0],
        minor=device.capability[1],
        total_memory=memory_bytes,
        multi_processor_count=device.n_multiprocessors,
        max_threads_per_multi_processor=2048 if device.capability[1] == 0 and device.capability[0] < 12 else 1536,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65_536,
        shared_memory_per_block=49_152,
        shared_memory_per_block_optin=device.shared_memory_bytes,
        shared_memory_per_multiprocessor=device.shared_memory_bytes + 1024,
        L2_cache_size=50 * 2**20,
        warp_size=32,
        gcnArchName=device.name,
        is_integrated=0,
    )
    stream, generator = _Stream(), _RealGenerator()
    answers = {
        "is_available is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device current_device_index _exchange_device _maybe_exchange_device initial_seed": 0,
        "get_device_properties": properties,
        "get_device_name": device.name,
        "get_device_capability": device.capability,
        "mem_get_info": (memory_bytes, memory_bytes),
        "current_stream default_stream": stream,
        "get_rng_state": generator.get_state(),
        "init _lazy_init synchronize set_device set_device_index set_stream empty_cache graph_pool_handle": None,
        "manual_seed manual_seed_all set_rng_state reset_peak_memory_stats reset_max_memory_allocated": None,
    }
    stand_ins = {name: _always(value) for names, value in answers.items() for name in names.split()}
    stand_ins |= dict.fromkeys(("device", "device_of", "device_index", "stream", "graph"), _Context)
    for counter in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
        stand_ins[counter] = lambda *args, **kwargs: host_reads.not_checked(0)
    stand_ins |= {"Stream": _Stream, "ExternalStream": _Stream, "Event": _Event, "CUDAGraph": _Graph}
    stand_ins |= {"default_generators": (generator,), "current_accelerator": _always(torch.device("cuda"))}
    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"):
        constructor = stand_ins[f"{kind}Tensor"] = _typed_constructor(getattr(torch, f"{kind}Tensor").dtype)
        constructor.__name__ = f"{kind}Tensor"
    for module in (torch.cuda, torch.cuda.streams, torch.accelerator):
        vars(module).update({name: value for name, value in stand_ins.items() if name in vars(module)})
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing, mark=_nothing)
    vars(torch._C)["_cuda_getCurrentRawStream"] = _always(0)
    torch.Tensor.record_stream = _nothing  # type: ignore[method-assign]
    torch.version.cuda = torch.version.cuda or "12.8"
    vars(torch)["Generator"] = _Generator
