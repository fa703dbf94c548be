"""Our interleave and our whole shuffle of a GPT-OSS-120B layer, each beside FlashInfer's interleave alone."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernellib
from kernellib._machine import machine
from kernellib.bench import timing
from kernellib.bench.results import WrongResultError, installed, show
from kernellib.ops import fp4

__all__ = ["run", "show"]

STACKS = {"gate and up": (128, 5760, 90), "down": (128, 2880, 90)}
PEER = "flashinfer interleave"
Layout = Callable[[Tensor], Tensor]
OURS: dict[str, Layout] = {
    "interleave": fp4.block_scale_interleave,
    "shuffle": partial(fp4.shuffle_matrix_sf_a, epilogue_tile_m=128),
}


def run() -> dict[str, Any]:
    torch.manual_seed(0)
    peers = installed(["flashinfer"])
    card, bytes_per_us = machine(peers), timing.copy_bytes_per_us()
    rows = [row for matrix, shape in STACKS.items() for row in measure(matrix, shape, peers, bytes_per_us)]
    return {**card, "copy_tb_per_s": round(bytes_per_us / 1e6, 3), "rows": rows}


def measure(
    matrix: str, shape: tuple[int, int, int], peers: list[str], bytes_per_us: float, device: str = "cuda"
) -> list[dict[str, Any]]:
    random_stack = partial(torch.randint, 1, 256, shape, dtype=torch.uint8, device=device)
    stack = random_stack()
    rotation = [stack, *(random_stack() for _ in range(timing.rotation_sets(stack.nbytes) - 1))]
    with kernellib.backend("reference"):
        expected = {name: layout(stack) for name, layout in OURS.items()}

    def time(name: str, layout: Layout, right: Tensor) -> float:
        if not torch.equal(layout(stack), right):
            raise WrongResultError(f"the {name} of the {matrix} scales differs from the reference")
        # Results that are kept get memory of their own. One block, written again and again, could stay in L2.
        kept: dict[int, Tensor] = {}
        launches = [lambda n=n: kept.update({n: layout(rotation[n])}) for n in range(len(rotation))]
        return round(timing.device_us(launches), 1)

    # torch may hand out up to 1 MB more than was asked for.
    allocated = timing.extra_bytes(partial(torch.empty_like, expected["interleave"]))
    theirs = {}
    if "flashinfer" in peers:
        theirs[PEER] = time(PEER, importlib.import_module("flashinfer").block_scale_interleave, expected["interleave"])
    return [
        {
            "case": f"{name}, {matrix}",
            "shape": list(shape),
            "kernellib_us": time(name, layout, expected[name]),
            "peers_us": theirs,
            "floor_us": round((stack.nbytes + expected[name].nbytes) / bytes_per_us, 1),
            "bytes_beyond_output": timing.extra_bytes(partial(layout, stack)) - allocated,
        }
        for name, layout in OURS.items()
    ]
