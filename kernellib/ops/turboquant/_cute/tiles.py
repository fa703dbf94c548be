"""Take a warp's tile of a stage into registers. Lane 4 g + t has the scales of tokens g and g + 8."""

import math
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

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


def locate(tiling: Tiling, ring_at: Int32, warp: Int32, token_in_row: Int32) -> Reader:
    lane, (layer, column) = cute.arch.lane_idx(), ptx.divide(warp, COLUMNS)
    first_row = layer * TILE
    tile_at = ring_at + first_row * tiling.row_bytes + column * tiling.slot.size
    return Reader(
        fields.locate(tiling, tile_at, is_key=True),
        fields.locate(tiling, tile_at, is_key=False),
        ptx.pinned(tile_at + (lane >> 2) * tiling.row_bytes),
        (first_row + (lane >> 2)) * tiling.row_tokens + token_in_row,
        ptx.pinned(ptx.shared_memory() + 4 * lane),
    )


def load(tiling: Tiling, reader: Reader, stage_offset: Int32) -> Tile:
    def scales(field_at: int) -> list[Float32]:
        return [ptx.load_half(reader.slot_at + stage_offset + row * tiling.row_bytes + field_at) for row in (0, 8)]

    slot, words = tiling.slot, [fields.load(field, stage_offset) for field in (reader.keys, reader.values)]
    norms = [] if slot.key_fp8 else scales(slot.norm_at)
    return Tile(words[0], words[1], norms, scales(slot.step_at), scales(slot.step_at + 2))


def mask(
    tiling: Tiling, reader: Reader, tokens_left: Int32, scores: list[list[Float32]], tile: Tile
) -> tuple[list[list[Float32]], Tile]:
    """A slot past the length may hold NaN, which a weight of 0 would not remove. Codes are finite as they are."""
    is_live = [reader.token + row * tiling.row_tokens < tokens_left for row in (0, 8)]
    scores = [
        [ptx.select(is_live[at // 2], score, Float32(-math.inf)) for at, score in enumerate(four)] for four in scores
    ]
    steps, minima = (
        [ptx.select(is_live[at], scale, Float32(0.0)) for at, scale in enumerate(scales)]
        for scales in (tile.steps, tile.minima)
    )
    return scores, tile._replace(steps=steps, minima=minima)
