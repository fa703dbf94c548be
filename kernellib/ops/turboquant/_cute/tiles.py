"""Take a warp's tile of a stage into registers. Lane 4 g + t has the scales of tokens g and g + 8."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from kernellib.ops._hopper import ptx
from kernellib.ops.turboquant._cute import fields
from kernellib.ops.turboquant._cute.fields import Field
from kernellib.ops.turboquant._cute.tiling import COLUMNS, TILE, Tiling


class Reader(NamedTuple):
    """What a lane needs to find its share of any stage."""

    keys: Field
    values: Field
    slot_at: Int32  # Of token g, in the ring's first stage.
    token: Int32  # That token's place among the stage's.
    table_at: Int32  # The lane's copy of the centroids.


class Tile(NamedTuple):
    key_words: list[list[Int32]]
    value_words: list[list[Int32]]
    norms: list[Float32]  # Empty with FP8 keys.
    steps: list[Float32]
    minima: list[Float32]


class Scored(NamedTuple):
    """What is left of a tile once its keys have become scores."""

    scores: list[list[Float32]]  # For each octet, those of token g for the lane's two heads, and then of token g + 8.
    value_words: list[list[Int32]]
    steps: list[Float32]
    minima: list[Float32]


def locate(tiling: Tiling, ring_at: Int32, warp: Int32, token_in_row: Int32) -> Reader:
    lane, (layer, column) = cute.arch.lane_idx(), ptx.divide(warp, COLUMNS)
    first_row = layer * tiling.tiles * TILE
    tile_at = ring_at + first_row * tiling.row_bytes + column * tiling.slot.size
    return Reader(
        fields.locate(tiling, tile_at, is_key=True),
        fields.locate(tiling, tile_at, is_key=False),
        ptx.pinned(tile_at + (lane >> 2) * tiling.row_bytes),
        (first_row + (lane >> 2)) * tiling.row_tokens + token_in_row,
        ptx.pinned(ptx.shared_memory() + 4 * lane),
    )


def load(tiling: Tiling, reader: Reader, offset: Int32) -> list[Tile]:
    return [_load(tiling, reader, offset + tile * TILE * tiling.row_bytes) for tile in range(tiling.tiles)]


def _load(tiling: Tiling, reader: Reader, stage_offset: Int32) -> Tile:
    def scales(field_at: int) -> list[Float32]:
        return [ptx.load_half(reader.slot_at + stage_offset + row * tiling.row_bytes + field_at) for row in (0, 8)]

    slot, words = tiling.slot, [fields.load(field, stage_offset) for field in (reader.keys, reader.values)]
    norms = [] if slot.key_fp8 else scales(slot.norm_at)
    return Tile(words[0], words[1], norms, scales(slot.step_at), scales(slot.step_at + 2))


def mask(tiling: Tiling, reader: Reader, tokens_left: Int32, scored: Sequence[Scored]) -> list[Scored]:
    """A slot past the length may hold NaN, which a weight of 0 would not remove. Codes are finite as they are."""
    return [
        _mask(tile, [reader.token + (at * TILE + row) * tiling.row_tokens < tokens_left for row in (0, 8)])
        for at, tile in enumerate(scored)
    ]


def _mask(tile: Scored, is_live: Sequence[Boolean]) -> Scored:
    scores = [
        [ptx.select(is_live[at // 2], score, Float32(-math.inf)) for at, score in enumerate(four)]
        for four in tile.scores
    ]
    steps, minima = (
        [ptx.select(is_live[at], scale, Float32(0.0)) for at, scale in enumerate(scales)]
        for scales in (tile.steps, tile.minima)
    )
    return Scored(scores, tile.value_words, steps, minima)
