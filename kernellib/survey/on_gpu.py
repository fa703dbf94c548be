"""The process that compute-sanitizer watches: it runs one case on one side of a kernel's threshold."""

import json
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernellib.audit.api import find_case

MARK = "kernellib-side: "
# The sanitizer pads each allocation by this much.
_PADDING_BYTES = 2**16
_SLACK_BYTES = 2**26


@dataclass(frozen=True)
class Trial:
    call: str
    # The sizes for "below" and for "at".
    sides: dict[str, dict[str, Any]]
    kernel: str
    # The case's other kernels that fail at this size.
    faulty_too: list[str]
    # The argument whose address goes wrong, and how far outside its storage that lands.
    tensor: str | None
    reach_bytes: int
    # The autotune configuration that fails.
    config: str | None = None

    @property
    def spacer_bytes(self) -> int:
        return self.reach_bytes + _SLACK_BYTES if self.reach_bytes >= _PADDING_BYTES else 0


class Watch:
    """Skips a case's Triton launches, except for the kernel under test and those that may compute indices for it."""

    def __init__(self, trial: Trial) -> None:
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.jit import JITFunction

        self._trial, self._launch = trial, JITFunction.run
        # A CuTe DSL kernel does not pass through here.
        self.launches = int(not trial.kernel.isidentifier())
        self.refused = False
        JITFunction.run = lambda kernel, *args, **kwargs: self._run(kernel, args, kwargs)
        # The configuration that fails wins. In other kernels all tie, and the first wins.
        Autotuner._bench = lambda *args, config, **kwargs: [1.0 if str(config) == trial.config else 2.0] * 3
        Autotuner.check_disk_cache = lambda tuner, key, configs, benchmark: benchmark()

    def run_side(self, side: str) -> dict[str, Any]:
        case, sizes = find_case(self._trial.call, self._trial.sides[side])
        error = None
        try:
            case.load()(**sizes)
            torch.cuda.synchronize()
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}".splitlines()[0]
        return {"side": side, "launches": self.launches, "refused": self.refused, "error": error}

    def _run(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = kernel.fn.__name__
        if name != self._trial.kernel:
            tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
            needed = name not in self._trial.faulty_too and not all(it.is_floating_point() for it in tensors)
            return self._launch(kernel, *args, **kwargs) if needed else None
        blamed = (dict(zip(kernel.arg_names, args, strict=False)) | kwargs).get(self._trial.tensor or "")
        moved = None
        if self._trial.spacer_bytes and isinstance(blamed, torch.Tensor):
            moved = _isolated_copy(_bytes_of(blamed), self._trial.spacer_bytes)
            args, kwargs = tree_map_only(torch.Tensor, lambda it: _redirected(it, blamed, moved), (args, kwargs))
        torch.cuda.synchronize()
        self.launches, self.refused = self.launches + 1, True
        compiled = self._launch(kernel, *args, **kwargs)
        self.refused = False
        torch.cuda.synchronize()
        if moved is not None and isinstance(blamed, torch.Tensor):
            _bytes_of(blamed).copy_(moved)
        return compiled


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _isolated_copy(data: torch.Tensor, spacer_bytes: int) -> torch.Tensor:
    """A copy with freed memory on both sides, since the sanitizer accepts any address inside any allocation."""
    neighbours = [data.new_empty(spacer_bytes), data.clone(), data.new_empty(spacer_bytes)]
    return neighbours[1]


def _redirected(tensor: torch.Tensor, blamed: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    if tensor.untyped_storage().data_ptr() != blamed.untyped_storage().data_ptr():
        return tensor
    return moved.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


if __name__ == "__main__":
    side, description = sys.argv[1:]
    outcome = Watch(Trial(**json.loads(description))).run_side(side)
    print(MARK + json.dumps(outcome), file=sys.stderr, flush=True)
