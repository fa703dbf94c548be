"""Random kernels in three languages: the bytes that they touch on a GPU, and those that the analysis predicts."""

import ctypes
import functools
import json
import random
import re
import runpy
from pathlib import Path

import numpy as np
import torch

from kernellib import audit
from kernellib.audit.analysis.execution.kernel import execute
from kernellib.audit.analysis.execution.state import Options
from kernellib.audit.analysis.proof.evaluation import Evaluator, variables_in
from kernellib.audit.analysis.symbolic.expression import expression_pool
from kernellib.audit.analysis.symbolic.logic import all_of
from kernellib.audit.analysis.symbolic.rewrite import intended, machine
from kernellib.audit.model.records import Launch, Storage, TensorArgument
from tests.audit.analysis.generated import random_condition, random_number
from tests.audit.analysis.launching import SITE

LANGUAGES = ("triton", "cute", "cuda")
_LANES = 64
# A 32-bit offset of either sign lands inside the guard allocation.
_GUARD_BEFORE, _GUARD_AFTER = 2**31, 2**32
_UNSUPPORTED_PTX_VERSION = 222

_HEADERS = {
    "triton": "import triton\nimport triton.language as tl\n",
    "cute": "import cutlass\nfrom cutlass import cute\nfrom cutlass.cute.runtime import from_dlpack\n",
    "cuda": "from kernellib import audit\n",
}
_KERNELS = {
    "triton": """
@triton.jit(do_not_specialize=["n", "stride", "d", "trips"])
def kernel{seed}(out, table, n, stride, d, trips):
    pid, lane = tl.program_id(0), tl.arange(0, 64)
    carried = pid + lane * 0
    for i in range(trips):
        index = tl.load(table + {position})
        tl.store(out + tl.cast({offset}, tl.{type}32) + lane * 0, 1, mask={mask})
        carried += tl.cast({advance}, tl.int32)

def run{seed}(programs, *arguments):
    kernel{seed}[(programs,)](*arguments, num_warps=1 + {seed} % 2)
""",
    "cute": """
@cute.kernel
def kernel{seed}(out, table, n: cutlass.Int32, stride: cutlass.Int32, d: cutlass.Int32, trips: cutlass.Int32):
    pid, lane = cutlass.Int32(cute.arch.block_idx()[0]), cutlass.Int32(cute.arch.thread_idx()[0])
    carried = pid
    for i in cutlass.range(trips, unroll=1):
        index = table[{position}]
        if {mask}:
            cute.make_tensor(out.iterator + cutlass.Int32({offset}), cute.make_layout(1))[0] = cutlass.Int8(1)
        carried += cutlass.Int32({advance})

@cute.jit
def host{seed}(programs: cutlass.Int32, out, table, n: cutlass.Int32, stride: cutlass.Int32, d: cutlass.Int32,
               trips: cutlass.Int32):
    kernel{seed}(out, table, n, stride, d, trips).launch(grid=(programs, 1, 1), block=(64, 1, 1))

def run{seed}(programs, out, table, *scalars):
    host{seed}(programs, from_dlpack(out), from_dlpack(table), *scalars)
""",
    "cuda": '''
def run{seed}(programs, *arguments):
    audit.cuda_kernel("""
typedef signed char int8; typedef short int16; typedef int int32; typedef long long int64; typedef unsigned uint32;
template <class A, class B> __device__ auto least(A a, B b) {{ return a < b ? a : b; }}
template <class A, class B> __device__ auto most(A a, B b) {{ return a < b ? b : a; }}
__global__ void kernel{seed}(int8* out, const int* table, int n, int stride, int d, int trips) {{
    int pid = blockIdx.x, lane = threadIdx.x, carried = pid;
    for (int i = 0; i < trips; i++) {{
        int index = table[{position}];
        volatile {type}32 offset = {offset};
        if ({mask}) out[offset] = 1;
        carried += {advance};
    }}
}}""", "kernel{seed}")(programs, 64, *arguments)
''',
}
_SPELLINGS = {
    "triton": {},
    "cute": {
        r"tl\.m(in|ax)imum": r"cutlass.m\1",
        r"tl\.cast\(\{\}, tl\.int(\d+)\)": r"cutlass.Int\1({})",
        r"tl\.where.*": "cutlass.Int64(cutlass.select_({}, cutlass.Int64({}), cutlass.Int64({})))",
        r"^(\d+)$": r"cutlass.Int32(\1)",
    },
    "cuda": {
        r"tl\.minimum": "least",
        r"tl\.maximum": "most",
        r"tl\.cast\(\{\}, tl\.(int\d+)\)": r"\1({})",
        r"tl\.where.*": "({} ? {} : {})",
        "//": "/",
    },
}


def _spelled(node, language):
    text = node.text
    for pattern, replacement in _SPELLINGS[language].items():
        text = re.sub(pattern, replacement, text)
    return text.format(*(_spelled(operand, language) for operand in node.operands))


def _source(language, seed):
    rng, names = random.Random(seed), ["pid", "lane", "i", "index", "carried", "lane"]
    offset = _spelled(random_number(rng, rng.choice([2, 3, 4]), names), language)
    scaled = _spelled(random_number(rng, 1, names), language)
    return _KERNELS[language].format(
        seed=seed,
        position=rng.choice(["pid", "lane", "i"]),
        offset=rng.choice([offset, f"{scaled} * stride + {offset}"]),
        type=rng.choice(["int", "int", "uint"]),
        mask=_spelled(random_condition(rng, 2, names), language),
        advance=_spelled(random_number(rng, rng.choice([0, 1]), ["stride", "d", "lane", "pid"]), language),
    )


def _case(path, seeds):
    kernels = runpy.run_path(path)
    for seed in seeds:
        rng = random.Random(seed)
        for strides in ([1, 7, 1000], [2**24 + 1, 3 * 2**27, 2**30 + 5]):
            out = torch.empty(4096, dtype=torch.int8, device="cuda")
            table = torch.tensor([rng.randrange(-20, 300) for _ in range(_LANES)], dtype=torch.int32, device="cuda")
            scalars = rng.choice([37, 5000, 2**31 - 1]), rng.choice(strides), rng.choice([2, 3, 96]), rng.choice([1, 5])
            kernels[f"run{seed}"](rng.choice([1, 3]), out, table, *scalars)


def generated_launches(language, seeds, folder):
    """Two launches of each kernel, as the auditor captures them: one with a small stride and one with a large."""
    path = Path(folder) / f"{language}_kernels.py"
    path.write_text(_HEADERS[language] + "".join(_source(language, seed) for seed in seeds))
    return audit.launches(functools.partial(_case, str(path), seeds), timeout=600)


def _tensor(launch, dtype):
    """None if the compiler dropped it."""
    return next((tensor for tensor in launch.tensors if tensor.dtype.endswith(dtype)), None)


def predicted(launch, reading=machine):
    """The offsets of all bytes that the launch stores to."""
    with expression_pool():
        execution = execute(launch, Options(), float("inf"))
        if execution.approximated:
            execution = execute(launch, Options(unrolled=frozenset(execution.approximated)), float("inf"))
        offsets = set()
        for access in (access for access in execution.accesses if access.operation == "store"):
            exprs = [reading(expr) for expr in (access.offset, all_of([access.path, access.mask]))]
            variables = variables_in(exprs)
            assert all(atom.op == "symbol" for atom in variables), f"{launch.kernel} was not followed exactly"
            grids = np.meshgrid(*(np.arange(atom.low, atom.high + 1) for atom in variables))
            evaluate = Evaluator({atom: grid.ravel() for atom, grid in zip(variables, grids, strict=True)})
            offset, live = np.broadcast_arrays(*map(evaluate, exprs))
            offsets.update(start + i for start in offset[live != 0].tolist() for i in range(access.nbytes.constant))
    return sorted(offsets)


def wraps(launch):
    return predicted(launch) != predicted(launch, intended)


def with_addresses(launch, addresses):
    """The parameters, with the invented address of each tensor replaced by the one given for its dtype."""
    parameters = launch.parameters
    for dtype, address in addresses.items():
        if (tensor := _tensor(launch, dtype)) is not None:
            invented, real = (value.to_bytes(8, "little") for value in (tensor.address, address))
            parameters = [parameter.replace(invented, real) for parameter in parameters]
    return parameters


class GuardedGpu:
    """Runs a launch's own PTX with its output in the middle of one allocation, so that no wrap can fault."""

    def __init__(self):
        self._guard = torch.zeros(_GUARD_BEFORE + _GUARD_AFTER + 4096, dtype=torch.int8, device="cuda")
        self._driver = ctypes.CDLL("libcuda.so.1")

    def _function(self, launch):
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        # A compiler may be newer than the driver. These kernels use nothing that is newer than PTX 8.0.
        for ptx in (launch.ptx, *(re.sub(r"\.version \S+", f".version {v}", launch.ptx) for v in (9.0, 8.7, 8.0))):
            status = self._driver.cuModuleLoadData(ctypes.byref(module), ptx.encode())
            if status != _UNSUPPORTED_PTX_VERSION:
                break
        assert status == 0, f"cuModuleLoadData gave {status}"
        name = (launch.entry or launch.kernel).encode()
        assert self._driver.cuModuleGetFunction(ctypes.byref(function), module, name) == 0
        return function

    def touched(self, launch):
        table = torch.tensor(_table(launch), dtype=torch.int32, device="cuda")
        parameters = with_addresses(launch, {"int8": self._guard.data_ptr() + _GUARD_BEFORE, "int32": table.data_ptr()})
        buffers = [ctypes.create_string_buffer(parameter, len(parameter)) for parameter in parameters]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        function = self._function(launch)
        torch.cuda.synchronize()
        status = self._driver.cuLaunchKernel(function, *launch.grid, *launch.block, 16_384, None, pointers, None)
        assert status == 0, f"cuLaunchKernel gave {status}"
        torch.cuda.synchronize()
        words = self._guard.view(torch.int64)
        hit = words.nonzero().flatten()
        word, byte = words[hit].cpu().view(torch.int8).reshape(-1, 8).nonzero().unbind(1)
        words[hit] = 0
        return sorted((hit.cpu()[word] * 8 + byte - _GUARD_BEFORE).tolist())


def _table(launch):
    table = _tensor(launch, "int32")
    return [] if table is None else np.frombuffer(table.storage.contents, np.int32).tolist()


def as_fixture(launch, touched):
    """One line of JSON. Comments, source lines and debug sections are left out of the PTX."""
    code = re.sub(r"(?s)\.section.*", "", launch.ptx.rstrip("\0"))
    code = re.sub(r"//.*|(?m:^\s*\.(?:loc|file)\s.*)", "", code)
    fields = {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "ptx": "\n".join(" ".join(line.split()) for line in code.splitlines() if line.strip()),
        "grid": launch.grid,
        "block": launch.block,
        "parameters": [parameter.hex() for parameter in with_addresses(launch, _FIXTURE_ADDRESSES)],
        "table": _table(launch),
        "touched": touched,
    }
    return json.dumps(fields, separators=(",", ":"))


_FIXTURE_ADDRESSES = {"int8": 1 << 44, "int32": 1 << 45}


def from_fixture(line):
    """The launch, and the offsets that the GPU touched."""
    fields = json.loads(line)
    out = Storage(_FIXTURE_ADDRESSES["int8"], 4096)
    table = Storage(_FIXTURE_ADDRESSES["int32"], 4 * _LANES, np.array(fields["table"], np.int32).tobytes())
    tensors = (
        TensorArgument("out", out, out.address, "int8", 1, (4096,), (1,)),
        TensorArgument("table", table, table.address, "int32", 4, (_LANES,), (1,)),
    )
    parameters = tuple(map(bytes.fromhex, fields["parameters"]))
    grid, block = tuple(fields["grid"]), tuple(fields["block"])
    return Launch("", fields["ptx"], grid, block, parameters, ("",) * len(parameters), tensors, SITE), fields["touched"]
