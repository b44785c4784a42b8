"""Whole numbers of tiles, blocks and groups."""


def ceil_div(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
