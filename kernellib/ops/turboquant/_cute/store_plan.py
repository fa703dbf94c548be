"""Compile the Hopper store for a call's layouts."""

import math

import cutlass
import torch

from kernellib.ops._launch.cute_launch import compile_kernel, layout
from kernellib.ops._launch.operation import Plan
from kernellib.ops.turboquant._arguments import StoreTensors
from kernellib.ops.turboquant._cute.quantise import LAYER
from kernellib.ops.turboquant._cute.store import TurboQuantStore
from kernellib.ops.turboquant._format import SlotFormat


def compile_for(call: StoreTensors, slot: SlotFormat) -> Plan:
    layouts = (
        *(layout(tensor, 1, vectors=True) for tensor in (call.key, call.value)),
        *(layout(tensor, 1) for tensor in (call.kv_cache, call.slot_mapping)),
        layout(call.rotation, 0, vectors=True),
        layout(call.midpoints, 0),
    )
    return compile_kernel(TurboQuantStore(slot), layouts, (cutlass.Int32,))


def plan(call: StoreTensors, slot: SlotFormat) -> Plan:
    n_tokens, kv_heads, _ = call.key.shape
    processors = torch.cuda.get_device_properties(call.key.device).multi_processor_count
    compiled, blocks = compile_for(call, slot), min(processors, math.ceil(n_tokens * kv_heads / LAYER))
    return lambda *tensors: compiled(*tensors, blocks)
