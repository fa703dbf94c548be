"""CUDA autocast for meta tensors, which torch's own skips. The types matter because kernels are compiled for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernellib.audit.capture.tensors import contents

# From "CUDA Op-Specific Behavior" in torch.amp's documentation.
_TO_LOWER_PRECISION = """
    __matmul__ __rmatmul__ addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d einsum linalg_multi_dot linear matmul mm multi_head_attention_forward mv prelu
    scaled_dot_product_attention
"""
_TO_FLOAT32 = """
    __pow__ __rdiv__ __rpow__ __rtruediv__ acos asin binary_cross_entropy_with_logits cdist cosh cosine_similarity
    cross_entropy cumprod cumsum dist erfinv exp expm1 group_norm kl_div l1_loss layer_norm log log10 log1p log2
    log_softmax logsumexp mse_loss nll_loss norm normalize pow prod reciprocal rsqrt sinh smooth_l1_loss softmax softmin
    softplus sum tan
"""
_LOWERS = dict.fromkeys(_TO_LOWER_PRECISION.split(), True) | dict.fromkeys(_TO_FLOAT32.split(), False)


def call(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name in _LOWERS and kwargs.get("out") is None and kwargs.get("dtype") is None:
        dtype = torch.get_autocast_dtype("cuda") if _LOWERS[name] else torch.float32

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and contents.on_device(tensor)
            return tensor.to(dtype) if eligible else tensor

        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
    return func(*args, **kwargs)
