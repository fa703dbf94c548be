"""Point at a scale, and see where it goes in the 128 x 4 tiles.

The template's script repeats `frame`, which draws the first one. A browser test holds the two together.
"""

from dataclasses import dataclass
from typing import Any

from kernellib.ops.fp4._layout import padded
from kernellib.viz.fragments import Fragment, render

MOST_ROWS, MOST_COLUMNS = 65_536, 512
# By the rows that are permuted together. A block of 8 leaves them in order.
SHUFFLES = {8: "none", 16: "in blocks of 16", 32: "in blocks of 32"}


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    block: int = 8

    def source_row(self, place: int) -> int:
        within = place % self.block
        return place - within + within % 8 * (self.block // 8) + within // 8

    def place_of(self, row: int) -> int:
        within, step = row % self.block, self.block // 8
        return row - within + within % step * 8 + within // step


def explore_scales(rows: int, columns: int) -> Fragment:
    """It opens in the last tile of the first band, where any padded columns show."""
    if not isinstance(rows, int) or not 32 <= rows <= MOST_ROWS or rows % 32:
        raise ValueError(f"rows is {rows!r}; expected a multiple of 32, up to {MOST_ROWS:,}")
    if not isinstance(columns, int) or not 1 <= columns <= MOST_COLUMNS:
        raise ValueError(f"columns is {columns!r}; expected a whole number from 1 to {MOST_COLUMNS}")
    matrix, row, column = Matrix(rows, columns), min(37, rows - 1), columns - 1
    first = frame(matrix, row, column)
    limits = {"most_rows": MOST_ROWS, "most_columns": MOST_COLUMNS}
    opening = {"matrix": matrix, "row": row, "column": column, "frame": first}
    return render("scales.html", first["text"]["verdict"], data=None, shuffles=SHUFFLES, **opening, **limits)


def frame(matrix: Matrix, row: int, column: int) -> dict[str, Any]:
    """The sentences, the numbers that place the marks, and each word's row in the band and count of scales."""
    all_rows, all_columns = padded(matrix.rows, matrix.columns)
    place = matrix.place_of(row)
    band, quarter, line, tile, byte = place // 128, place % 128 // 32, place % 32, column // 4, column % 4
    terms = {"band": (band, 128 * all_columns), "tile": (tile, 512), "line": (line, 16), "word": (quarter, 4)}
    offset, size = sum(count * stride for count, stride in terms.values()) + byte, all_rows * all_columns
    is_scale = row < matrix.rows and column < matrix.columns
    first_row = band * 128
    return {
        "text": {
            "verdict": f"Row {row:,}, column {column} "
            + (f"goes to byte {offset:,}." if is_scale else f"is padding: byte {offset:,} is 0."),
            "moved": f"The shuffle puts this row in place {place:,}." if place != row else "The row keeps its place.",
            "matrix": f"Rows {first_row:,} to {first_row + 127:,}",
            "memory": f"Its tile, from byte {offset // 512 * 512:,}",
            "size": f"{matrix.rows:,} x {matrix.columns} scales take {all_rows:,} x {all_columns} = {size:,} bytes, "
            f"of which {size - matrix.rows * matrix.columns:,} are padding.",
            **{name: f"{count:,} x {stride:,}" for name, (count, stride) in terms.items()},
            "byte": str(byte),
            "offset": f"{offset:,}",
        },
        "marks": {
            "width": all_columns,
            "columns": matrix.columns,
            "rows": min(128, matrix.rows - first_row),
            "row": row % 128,
            "column": column,
            "tile": tile,
            "line": line,
            "byte": quarter * 4 + byte,
            "bands": all_rows // 128,
        },
        "words": [
            [source, min(4, matrix.columns - 4 * tile) if first_row + source < matrix.rows else 0]
            for source in (matrix.source_row(word % 4 * 32 + word // 4) for word in range(128))
        ],
    }
