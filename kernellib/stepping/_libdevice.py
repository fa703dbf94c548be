"""CUDA's maths library for the interpreter, which has none. Each function is computed in float64 and then rounded."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_AS_IN_NUMPY = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt floor ceil trunc rint "
    "abs copysign fmod hypot isnan isinf signbit"
)
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: np.vectorize(getattr(math, name), otypes="d") for name in ("erf", "erfc")},
    "pow": np.power,
    "divide": np.divide,
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "nearbyint": np.rint,
    "finite": np.isfinite,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp_rn": lambda x: 1 / x,
    "fma": lambda x, y, z: x * y + z,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "float2int_rn": lambda x: np.rint(x).astype(np.int32),
}


def find(name: str) -> Callable[..., Any]:
    plain = name.removeprefix("fast_")
    function = _FUNCTIONS.get(plain) or _FUNCTIONS.get(plain.removesuffix("f"))
    if function is None:
        raise NotImplementedError(f"the interpreter does not have libdevice.{name}")
    return partial(_apply, function)


def _apply(function: Callable[..., np.ndarray], *operands: Any) -> Any:
    tensors = [interpreter_semantic.to_tensor(operand) for operand in operands]
    data = function(*(tensor.to(tl.float64).handle.data for tensor in tensors))
    dtype = {"bool": tl.int1, "float64": tl.float64, "int64": tl.int64, "int32": tl.int32}[data.dtype.name]
    is_tile = any(tensor.type.is_block() for tensor in tensors)
    result = tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_tile else dtype)
    return result.to(tensors[0].dtype) if dtype == tl.float64 else result
