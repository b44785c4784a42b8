"""Tile shapes."""

import triton

ELEMENTS_PER_PROGRAM = 4096


def row_tile(width: int, elements: int = ELEMENTS_PER_PROGRAM) -> tuple[int, int]:
    """(rows, columns): a program takes several short rows at once, or one long row piece by piece."""
    columns = min(triton.next_power_of_2(max(width, 1)), elements)
    return elements // columns, columns
