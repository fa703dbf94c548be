"""FlashInfer's wrapper: `plan` checks a page table and shares out its tokens, and `run` attends to them."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor
from kernellib.ops.paged_decode import _options, _plan, _schedule, _tables
from kernellib.ops.paged_decode._arguments import AXES
from kernellib.ops.paged_decode._options import Settings, number, read_settings, refuse_lacking, whole_number
from kernellib.ops.paged_decode._page_table import PageReader, PageTable, read_page_table

Cache = Tensor | tuple[Tensor, Tensor]


class BatchDecodeWithPagedKVCacheWrapper:
    """Attention of one token a request over a paged KV cache. One `plan` serves the `run` of every layer.

    Args:
        float_workspace_buffer: scratch, on the device of the cache. It need not be zeroed, and its size depends on the
            card and the heads, not on the batch; `plan` says how much is missing.
        kv_layout: "NHD" for pages of [page_size, Hk, D], or "HND" for [Hk, page_size, D].
        use_cuda_graph: keep every table at a fixed address, so that `plan` may be called between the replays of a
            captured `run`. It needs the three int32 buffers, of B + 1 entries, of the most pages, and of B.
        use_tensor_cores: either value gives the same kernel, which always uses them.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        **lacking: object,
    ) -> None:
        refuse_lacking("__init__", lacking, _options.LACKING_IN_CONSTRUCTOR)
        _tables.check_workspace(float_workspace_buffer)
        if kv_layout not in tuple(AXES):
            raise ValueError(f"kv_layout is {kv_layout!r}; expected 'NHD' or 'HND'")
        self._workspace, self._layout = float_workspace_buffer, kv_layout
        self.use_tensor_cores, self.is_cuda_graph_enabled = bool(use_tensor_cores), bool(use_cuda_graph)
        self._buffers = None
        if use_cuda_graph:
            buffers: Any = (paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer)
            self._buffers = _tables.GraphBuffers(*buffers)
            self._buffers.check(float_workspace_buffer.device)
        self._settings: Settings | None = None
        self._tables: _tables.Tables | None = None
        self._pages: Tensor | None = None
        self._given: tuple[object, ...] = ()
        self._reader, self._workers = PageReader(), 0

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: str | torch.dtype | None = None,
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        data_type: str | torch.dtype | None = None,
        sm_scale: float | None = None,
        *,
        non_blocking: bool = True,
        disable_split_kv: bool = False,
        **lacking: object,
    ) -> None:
        """Check the page table, and keep a copy. This waits for the device. If it raises, the last plan still stands.

        Args:
            indptr, indices, last_page_len: int32, on the host or the device. Request b owns the pages
                `indices[indptr[b] : indptr[b + 1]]`, and the last holds `last_page_len[b]` tokens, from 1 to
                `page_size`. A request with no page gets zeros.
            head_dim: 64, 128 or 256.
            window_left: w >= 0 keeps each request's last w + 1 tokens, and -1 keeps all.
            logits_soft_cap: m > 0 maps a score x to m * tanh(x / m).
            q_data_type: float16, the default, or bfloat16. The cache and the output have the same.
            sm_scale: multiplies the scores; by default head_dim ** -0.5.
            non_blocking: whatever its value, the copy is complete when `plan` returns.
            disable_split_kv: never cut a request, so that its bits do not depend on the rest of the batch.
        """
        refuse_lacking("plan", lacking | {"pos_encoding_mode": pos_encoding_mode}, _options.LACKING_IN_PLAN)
        given = (num_qo_heads, num_kv_heads, head_dim, page_size, logits_soft_cap, sm_scale)
        dtypes = (q_data_type, kv_data_type, o_data_type, data_type)
        # A server passes the very same objects at every step, and checking them takes a tenth of a plan's time.
        is_repeated = all(map(operator.is_, (*given, *dtypes), self._given))
        settings = self._settings if self._settings and is_repeated else read_settings(*given, dtypes)
        window_left = whole_number("window_left", window_left, -1)
        if self._workspace.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "plan() was called while a CUDA graph is captured; expected it before, and between replays"
            )
        table = read_page_table(indptr, indices, last_page_len, settings.page_size)
        if self._buffers is not None:
            self._buffers.check_room(table)
            self._check_unchanged(settings)
        owned = indices if indices.shape[0] == table.entries else indices[: table.entries]
        find_top_page = self._reader.start(owned)
        device, heads = self._workspace.device, (settings.num_qo_heads, settings.num_kv_heads)
        workers = self._workers if settings is self._settings else _plan.count_workers(device, *heads)
        spans, tile = table.spans(settings.page_size, window_left), _plan.tile_tokens(settings.head_dim)
        arrays = [spans, *_schedule.make_schedule(spans, workers, tile, not disable_split_kv)]
        top_page = find_top_page(int(table.indptr[0]))
        if settings is not self._settings:
            partial_shape = (_schedule.slots_needed(workers), settings.num_qo_heads, settings.head_dim + 1)
            self._partial: Tensor = _tables.carve_partial(self._workspace, partial_shape)
        self._upload(table, owned, arrays)
        self._settings, self._window_left, self._may_split = settings, window_left, not disable_split_kv
        self._workers, self._top_page, self._given = workers, top_page, (*given, *dtypes)

    begin_forward = plan

    def _check_unchanged(self, settings: Settings) -> None:
        for name, new, old in zip(Settings._fields, settings, self._settings or settings, strict=True):
            if new != old:
                raise ValueError(
                    f"{name} is {new}; expected the {old} of the first plan, which a captured graph would go on using. "
                    "Make another wrapper"
                )

    def _upload(self, table: PageTable, pages: Tensor, arrays: list[np.ndarray]) -> None:
        shapes = [array.shape for array in arrays]
        if self._tables is None or self._tables.shapes != shapes:
            self._tables = _tables.Tables(shapes, self._workspace.device)
        if self._buffers is None:
            self._pages = _tables.room_for_pages(table.entries, self._pages, self._workspace.device)
            self._pages[: table.entries].copy_(pages)
        else:
            self._pages = self._buffers.indices
            self._buffers.fill(table, pages)
        self._tables.fill(arrays)
        self._planned = [self._pages, *self._tables.views]

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        window_left: int | None = None,
        **lacking: object,
    ) -> Any:
        """The output, [B, Hq, D], or with `return_lse` the pair of it and the fp32 log-sum-exp in base 2, [B, Hq].

        Args:
            q: [B, Hq, D]. Head h attends to KV head h // (Hq / Hk).
            paged_kv_cache: [pages, 2, page_size, Hk, D] for NHD or [pages, 2, Hk, page_size, D] for HND, or a pair
                (k, v) without the second axis. With pages of one token, that axis may be left out too.
            q_scale, k_scale, v_scale: numbers by which q, K and V count as multiplied.
            out, lse: where to write the results.
            window_left: if given, it must be the one that was planned.
        """
        if lacking:
            refuse_lacking("run", lacking, _options.LACKING_IN_RUN)
        if self._settings is None:
            raise ValueError("run() was called before plan(); expected a plan first")
        if window_left is not None and window_left != self._window_left:
            raise ValueError(f"window_left is {window_left!r}; expected the {self._window_left} that was planned")
        heads, kv_heads, head_size, page_size, dtype, soft_cap, scale = self._settings
        check_is_tensor("q", q)
        keys, values = _keys_and_values(paged_kv_cache, self._layout, page_size)
        # Traced code would be compiled again for every top page. There, the kernel's own guard gives NaN.
        if not torch.compiler.is_compiling() and self._top_page >= keys.shape[0]:
            raise ValueError(
                f"paged_kv_cache has {keys.shape[0]} pages; expected more, since indices names page {self._top_page}"
            )
        scale *= number("q_scale", q_scale, 1.0) * number("k_scale", k_scale, 1.0)
        value_scale = number("v_scale", v_scale, 1.0)
        if out is None:
            out = torch.empty_like(q, memory_format=torch.contiguous_format)
        if lse is None and return_lse:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        sizes = (heads, kv_heads, head_size, page_size)
        _plan.decode(
            (q, keys, values, *self._planned, self._partial, out, lse),
            (self._layout, *sizes, dtype == torch.bfloat16, soft_cap, scale, value_scale, self._may_split),
        )
        return (out, lse) if return_lse else out

    def run_return_lse(self, q: Tensor, paged_kv_cache: Cache, **options: Any) -> tuple[Tensor, Tensor]:
        return self.run(q, paged_kv_cache, return_lse=True, **options)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The wrapper with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = (indptr_buffer, indices_buffer, last_page_len_buffer)
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def _keys_and_values(cache: Cache, layout: str, page_size: int) -> tuple[Tensor, Tensor]:
    ranks = (3, 4) if page_size == 1 else (4,)
    if isinstance(cache, Tensor) and cache.ndim - 1 in ranks and cache.shape[1] == 2:
        keys, values = cache.unbind(1)
    elif isinstance(cache, tuple | list) and len(cache) == 2 and all(_has_rank(part, ranks) for part in cache):
        keys, values = cache
    else:
        page = ", ".join(AXES[layout].split()[1:])
        raise ValueError(
            f"paged_kv_cache is {_describe(cache)}; expected [pages, 2, {page}], or a pair of [pages, {page}]"
        )
    axis = 1 if layout == "NHD" else 2
    return keys if keys.ndim == 4 else keys.unsqueeze(axis), values if values.ndim == 4 else values.unsqueeze(axis)


def _has_rank(value: object, ranks: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.ndim in ranks


def _describe(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value[:3]))})"
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
