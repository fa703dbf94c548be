"""The batches of both attention benchmarks, and what a user could run in place of a compressed cache."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from kernellib.bench import timing
from kernellib.bench.results import check_close

TOLERANCE = 1e-2  # Outputs are rounded to bf16.
FP8_TOLERANCE = 6e-2
WORKSPACE_BYTES = 256 * 2**20


class Heads(NamedTuple):
    query: int
    kv: int
    size: int = 128
    page_size: int = 16

    def __str__(self) -> str:
        size = "" if self.size == self._field_defaults["size"] else f" of {self.size}"
        pages = "" if self.page_size == self._field_defaults["page_size"] else f", pages of {self.page_size}"
        return f"{self.query}/{self.kv}{size}{pages}"


BATCHES = {
    "1 x 2k": (2048,),
    "1 x 32k": (32_768,),
    "16 x 1k": (1024,) * 16,
    "256 x 512": (512,) * 256,
    "64 x 4k": (4096,) * 64,
    "8 x 32k": (32_768,) * 8,
    "64 of 0.1k to 8k": tuple(100 + 127 * (37 * request % 64) for request in range(64)),
    "32k + 63 x 256": (32_768,) + (256,) * 63,
}
USUAL = Heads(32, 8)


class Requests(NamedTuple):
    """A batch, with enough sets of shuffled pages that a rotation through them reads from memory."""

    query: Tensor
    lengths: Tensor
    page_counts: Tensor
    pages: Tensor  # [sets, the pages of all requests]

    @classmethod
    def draw(cls, heads: Heads, lengths: tuple[int, ...], token_bytes: int, query_tokens: int = 1) -> "Requests":
        query = torch.randn(len(lengths) * query_tokens, heads.query, heads.size, dtype=torch.bfloat16, device="cuda")
        tokens = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        counts, sets = -(-tokens // heads.page_size), timing.rotation_sets(sum(lengths) * token_bytes)
        pages = torch.randperm(sets * int(counts.sum()), dtype=torch.int32, device="cuda")
        return cls(query, tokens, counts, pages.view(sets, -1))

    @property
    def query_tokens(self) -> int:
        return len(self.query) // len(self.lengths)

    def query_offsets(self) -> Tensor:
        return torch.arange(0, len(self.query) + 1, self.query_tokens, dtype=torch.int32, device=self.query.device)

    def page_table(self, page_size: int) -> tuple[Tensor, Tensor]:
        """FlashInfer's `indptr` and `last_page_len`."""
        return pad(self.page_counts, (1, 0)).cumsum(0).int(), (self.lengths - 1) % page_size + 1

    def block_tables(self) -> Tensor:
        in_use = torch.arange(int(self.page_counts.max()), device=self.pages.device) < self.page_counts[:, None]
        tables = self.pages.new_zeros(len(self.pages), *in_use.shape)
        tables[:, in_use] = self.pages
        return tables


def workspace(device: torch.device | str) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def flashinfer_wrapper(workspace: Tensor) -> Any:
    """On tensor cores. Its other kernel is slower on batches of equal lengths, and lacks some group sizes."""
    return importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)


def planned(wrapper_type: Callable[[Tensor], Any], requests: Requests, cache: Tensor) -> list[Callable[[], Tensor]]:
    """A `run` for each set of pages. `plan` is not timed, since one serves every layer."""
    (page_size, kv_heads, head_size), shared = cache.shape[2:], workspace(cache.device)
    indptr, last_page_len = requests.page_table(page_size)
    sizes = (requests.query.shape[1], kv_heads, head_size, page_size)
    rotation: list[Callable[[], Tensor]] = []
    for pages in requests.pages:
        wrapper = wrapper_type(shared)
        wrapper.plan(indptr, pages, last_page_len, *sizes, q_data_type=requests.query.dtype, kv_data_type=cache.dtype)
        rotation.append(partial(wrapper.run, requests.query, cache))
    return rotation


def time_all(heads: Heads, lengths: tuple[int, ...], with_flashinfer: bool) -> dict[str, float]:
    """torch's attention takes only requests of one length."""
    times = {"bf16 SDPA": _time_sdpa(heads, len(lengths), lengths[0])} if len(set(lengths)) == 1 else {}
    return times | ({"flashinfer, FP8": _time_flashinfer(heads, lengths)} if with_flashinfer else {})


def _attend(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One head, in fp32."""
    return (query.float() @ keys.float().T / len(query) ** 0.5).softmax(-1) @ values.float()


def _time_sdpa(heads: Heads, batch: int, length: int) -> float:
    """It gets a contiguous cache, with no pages to follow."""
    query = torch.randn(batch, heads.query, 1, heads.size, dtype=torch.bfloat16, device="cuda")
    sets = timing.rotation_sets(4 * batch * heads.kv * length * heads.size)
    keys, values = torch.randn(2, sets, batch, heads.kv, length, heads.size, dtype=query.dtype, device="cuda")
    attend = partial(scaled_dot_product_attention, query, enable_gqa=True)
    expected = _attend(query[0, 0, 0], keys[0, 0, 0], values[0, 0, 0])
    times = []
    # Importing vLLM turns cuDNN's kernel off, and that is usually the faster one.
    for kernels in ([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], [SDPBackend.FLASH_ATTENTION]):
        with sdpa_kernel(kernels, set_priority=True):
            check_close("SDPA", attend(keys[0], values[0])[0, 0, 0], expected, TOLERANCE)
            times.append(timing.device_us([partial(attend, *pair) for pair in zip(keys, values, strict=True)]))
    return min(times)


def _time_flashinfer(heads: Heads, lengths: tuple[int, ...]) -> float:
    requests = Requests.draw(heads, lengths, 2 * heads.kv * heads.size)
    shape = (requests.pages.numel(), 2, heads.page_size, heads.kv, heads.size)
    cache = torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(torch.float8_e4m3fn)
    rotation = planned(flashinfer_wrapper, requests, cache)
    first = (
        cache.view(torch.uint8)[requests.pages[0, : int(requests.page_counts[0])], :, :, 0].view(cache.dtype).float()
    )
    keys, values = first.transpose(0, 1).flatten(1, 2)[:, : lengths[0]]
    check_close("FlashInfer", rotation[0]()[0, 0], _attend(requests.query[0, 0], keys, values), TOLERANCE)
    return timing.device_us(rotation)
