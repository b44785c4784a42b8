"""Batches whose sequences lie one after another, from `query_start_loc[b]` up to `query_start_loc[b + 1]`."""

from kernproof._schema import ArgumentError, Call


def check_bounds(call: Call) -> None:
    if call.query_start_loc is None and call.T != call.B:
        raise ArgumentError(f"without query_start_loc each of the {call.B} sequences has one query, got {call.T}")
    if call.query_start_loc is not None and call.bounds != call.B + 1:
        raise ArgumentError(f"query_start_loc must have B + 1 = {call.B + 1} entries, got {call.bounds}")


def checked_starts(call: Call) -> list[int]:
    starts: list[int] = call.query_start_loc.tolist()
    if starts[0] != 0 or starts[-1] > call.T or starts != sorted(starts):
        raise ArgumentError(f"query_start_loc must rise from 0 to at most T={call.T}, got {call.query_start_loc}")
    return starts
