"""Small calls of TurboQuant's Hopper kernels, for their notebook."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import kernellib
from kernellib.incidents.turboquant.cases import BLOCK_SIZE, GROUP
from kernellib.incidents.turboquant.emulation import THREADS, emulated
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.vectors import QUAD
from kernellib.ops.turboquant import TurboQuant
from kernellib.ops.turboquant._arguments import DecodeOptions, DecodeTensors
from kernellib.ops.turboquant._cute import decode_plan, fields, scores, softmax, tiles
from kernellib.ops.turboquant._cute.decode import TurboQuantDecode
from kernellib.ops.turboquant._cute.tiling import COLUMNS, TILE

KV_HEADS = COLUMNS


class Attended(NamedTuple):
    """What a warp holds after one tile. The last axis of a register's array is the threads."""

    slots: np.ndarray  # The tile's bytes, [tokens, slot].
    reader: tiles.Reader
    tile: tiles.Tile
    key_quads: np.ndarray  # For each of a thread's quads, which of the key's it is.
    value_quads: np.ndarray
    scores: np.ndarray  # [tokens, heads], in log2 units.
    running: softmax.Running
    output: np.ndarray  # [heads, D]
    expected: np.ndarray

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.output - self.expected) / np.linalg.norm(self.expected))

    def key_threads(self) -> np.ndarray:
        """The thread that holds each quad of each token's key."""
        return _holders(self.key_quads, [THREADS // 4 + row for row in (0, 8)])

    def value_threads(self) -> np.ndarray:
        return _holders(self.value_quads, [2 * (THREADS % 4) + row for row in (0, 1, 8, 9)])


def decode_kernel(preset_name: str = "4bit_nc", head_size: int = 128, kv_heads: int = KV_HEADS) -> TurboQuantDecode:
    """The kernel that the library chooses for such a model."""
    preset = TurboQuant(preset_name, head_size, "cpu")
    slot, query = preset._format, torch.empty(1, GROUP * kv_heads, head_size)
    paged = (preset.new_cache(1, BLOCK_SIZE, kv_heads), torch.zeros(1, 1).int(), torch.zeros(1).int())
    call = DecodeTensors(query, *paged, None, None, None, query, None)
    options = DecodeOptions(slot.key_bits, slot.values_at, slot.value_bits, 1.0, norm_correction=True, max_splits=32)
    return decode_plan.choose_kernel(call, options, slot)


def attend(preset_name: str = "4bit_nc", head_size: int = 128, kv_head: int = 1, tokens: int = 13) -> Attended:
    """Emulate the warp of one KV head on a request of one page. The page's unused slots hold NaN."""
    if not (0 < tokens <= TILE and 0 <= kv_head < KV_HEADS):
        raise ValueError(f"got {tokens} tokens and KV head {kv_head}; expected 1 to {TILE}, and 0 to {KV_HEADS - 1}")
    preset, kernel = TurboQuant(preset_name, head_size, "cpu"), decode_kernel(preset_name, head_size)
    tiling, generator = kernel.tiling, torch.Generator().manual_seed(0)
    key, value = torch.randn(2, tokens, KV_HEADS, head_size, generator=generator).bfloat16()
    query = torch.randn(1, GROUP * KV_HEADS, head_size, generator=generator)
    page = preset.new_cache(1, BLOCK_SIZE, KV_HEADS).fill_(0xFF)
    with kernellib.backend("reference"):
        preset.store(key, value, page, torch.arange(tokens))
        expected = preset.decode(query, page, torch.tensor([[0]]), torch.tensor([tokens]))
    heads = slice(GROUP * kv_head, GROUP * (kv_head + 1))
    rotated = (query[0, heads] if tiling.slot.key_fp8 else query[0, heads] @ preset.rotation).numpy()

    with emulated(_shared_memory(kernel, preset.centroids, page)):
        reader = tiles.locate(tiling, kernel.ring_offset, kv_head, 0)
        queries = scores.load_queries(rotated[np.minimum(THREADS // 4, GROUP - 1)], reader.keys, head_size**-0.5)
        # The request's one page is the warp's first tile.
        running, tile = softmax.start(head_size, octets=1), tiles.load(tiling, reader, 0)[0]
        (scored,) = tiles.mask(
            tiling, reader, tokens, [scores.score_tile([queries], reader, tile, kernel.norm_correction)]
        )
        (logits,), tile = scored.scores, tile._replace(steps=scored.steps, minima=scored.minima)
        # A warp's first tile always wins the vote of `keep_in_range`.
        peaks = [np.fmax(logits[head], logits[2 + head]) for head in range(2)]
        softmax._rescale(running, peaks, np.fmax(*np.abs(tile.steps)))
        softmax.add_tile(running, scored, reader.values)
        softmax._settle(running, reader.values.bits)
        key_quads = np.array([fields.quad_index(reader.keys, quad) for quad in range(head_size // 16)])
        value_quads = np.array([fields.quad_index(reader.values, quad) for quad in range(head_size // 32)])

    by_token = np.reshape(logits, (2, 2, 8, 4)).transpose(0, 2, 3, 1).reshape(TILE, -1)[:, :GROUP]
    output = _output(running, value_quads, reader.values.bits)[:GROUP]
    slots = page[0, :, kv_head].numpy()
    return Attended(slots, reader, tile, key_quads, value_quads, by_token, running, output, expected[0, heads].numpy())


def store(slots: tuple[int, ...] = (20, -1, 21)) -> None:
    """Store a token of 4 KV heads in each of these slots. Three leave the second layer four rows short."""
    preset, kv_heads = TurboQuant("4bit_nc", 128, "cuda"), 4
    key, value = (torch.randn(len(slots), kv_heads, 128, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    with kernellib.backend("cute"):
        preset.store(key, value, preset.new_cache(2, BLOCK_SIZE, kv_heads), torch.tensor(slots, device="cuda"))


def _shared_memory(kernel: TurboQuantDecode, centroids: Tensor, page: Tensor) -> np.ndarray:
    shared = np.full(kernel.shared_bytes, 0xFF, np.uint8)
    if levels := len(centroids):
        byte = np.arange(256)
        pairs = centroids.half().numpy()[np.stack([byte % levels, byte // levels % levels], 1)]
        shared[: fields.TABLE_BYTES] = np.tile(pairs, WARP).view(np.uint8).ravel()
    shared[kernel.ring_offset :][: page.numel()] = page.numpy().ravel()
    return shared


def _output(running: softmax.Running, value_quads: np.ndarray, bits: int) -> np.ndarray:
    """The threads' sums in the order of the coordinates, divided by the total weight: `write_parts` and the merge."""
    output = np.zeros((8, 8 * len(running.sums)), np.float32)
    totals = running.total.reshape(2, 8, 4).sum(1)[:, THREADS % 4]
    for index, sums in enumerate(running.sums / (totals * running.step_scale)):
        coordinates = QUAD * value_quads[index // QUAD] + index % QUAD
        output[2 * (THREADS % 4) + np.arange(2)[:, None], coordinates] = sums / fields.value_unit(bits, index)
    return output


def _holders(quads: np.ndarray, rows: list[np.ndarray]) -> np.ndarray:
    threads = np.full((TILE, quads.max() + 1), -1)
    for tokens in rows:
        threads[tokens, quads] = THREADS
    return threads
