"""What the specs of recurrent layers share: ragged batches, and states in the slots of a pool."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from kernproof._harness import Case, Choice, Draw, Recipe, Size, Sparse, Spec, Workload, require
from kernproof._harness.contracts import as_bits, exact, same_bits
from kernproof._schema import Call, Result
from kernproof.conformance.specs.padding import padded

BATCH_FIELDS: dict[str, Size | Choice] = {
    "spare": Size(300, usual=3, default=0),
    "counts": Choice("equal", "ragged", "mixed", "edges", "average_one", telling=("equal", "ragged", "mixed", "edges")),
    "slots": Choice("shuffled", "ordered", "padded", "holes", telling=("shuffled", "shuffled", "padded", "holes")),
    "padding": Choice("none", "rows", rare=True),
    "initial": Choice(
        "default", "some", "none", "all", option="has_initial_state", telling=("default", "some", "some", "none")
    ),
    "stale": Choice("finite", "nan"),
    "index": Choice("int64", "int32"),
    "pool": Choice("small", "huge", rare=True, telling=("small",)),
    "steps": Choice("one", "several", rare=True),
}
"""`stale` is what a slot holds if nothing may read it. With `steps=several`, an engine's next calls follow."""


def served_batch(workload: Workload) -> dict[str, Any]:
    counts = "equal" if workload.queries == 1 or workload.sequences % 3 else "mixed"
    return {"B": workload.sequences, "Q": workload.queries, "counts": counts, "spare": workload.sequences % 3}


def batches_at_scale(*shapes: str) -> Iterator[str]:
    """Each shape as a padded batch of old and new requests, and over several steps."""
    for shape in shapes:
        yield f"{shape},slots=holes,padding=rows,initial=some,stale=nan,spare=2"
        yield f"{shape},initial=some,steps=several,index=int32,spare=1"


class RecurrentSpec(Spec):
    """Each call is held to the true result from the state that it was given. So a prompt gives the same result, within
    the bound, in one call, in chunks and token by token. Every slot that no sequence writes keeps its bits.
    """

    batched = ()
    without_sparse = {"only": {"pool": ["small"]}}
    by_token: tuple[str, ...]
    """The arguments that have a row for each token."""

    def state_shape(self, recipe: Recipe) -> tuple[int, ...]:
        raise NotImplementedError

    def settle(self, recipe: Recipe) -> Recipe:
        # A huge pool's slot numbers must fit 32 bits, and each of its slots costs a few pages.
        if math.prod(self.state_shape(recipe)) < 8 or not 0 < recipe.B + recipe.spare <= 64:
            recipe = recipe.but(pool="small")
        return recipe.but(steps="one") if recipe.pool == "huge" else recipe

    def needless(self, recipe: Recipe) -> str | None:
        return "more rows than query_start_loc names" if recipe.padding == "rows" else None

    def calls(self, recipe: Recipe) -> int:
        return super().calls(recipe) + 3 * (recipe.steps == "several")

    def tokens(self, recipe: Recipe) -> int:
        return int(_counts(recipe).sum())

    def batch(self, recipe: Recipe, draw: Draw, states: torch.Tensor, **by_token: torch.Tensor) -> dict[str, Any]:
        """These arguments, padded, and those that describe the batch."""
        pool, index, each = len(states), getattr(torch, recipe.index), (recipe.B,)
        counts = _counts(recipe)[draw.permutation(recipe.B)]
        slots = (torch.arange(pool) if recipe.slots == "ordered" else draw.permutation(pool))[: recipe.B]
        is_padding = {
            "padded": torch.arange(recipe.B) >= draw.integer(recipe.B // 2, max(recipe.B - 1, 0)),
            "holes": draw.chance(0.3, each),
        }
        if recipe.slots in is_padding:  # of several sequences, a longest one stays
            slots = slots.masked_fill(is_padding[recipe.slots], -1)
            if recipe.B > 1 and (slots[longest := counts.argmax()] < 0):
                counts[[int(longest), int(slots.argmax())]] = counts[[int(slots.argmax()), int(longest)]]
        has_state = draw.chance({"some": 0.5, "none": 0.0}.get(recipe.initial, 1.0), each)
        if recipe.stale == "nan":
            is_stale = torch.ones(pool, dtype=torch.bool)
            is_stale[slots[(slots >= 0) & has_state]] = False
            states[is_stale] = math.nan
        first = self._first_slot(recipe)
        return {
            **{name: padded(recipe, rows) for name, rows in by_token.items()},
            "states": Sparse(states, list(range(first, first + pool)), first + pool) if first else states,
            "slots": torch.where(slots < 0, slots, slots + first).to(index),
            "query_start_loc": pad(counts.cumsum(0), (1, 0)).to(index),
            **({} if recipe.initial == "default" else {"has_initial_state": has_state}),
        }

    def accept(self, given: Call, results: Sequence[torch.Tensor], wanted: Sequence[Result]) -> Sequence[torch.Tensor]:
        """Rows of padding may hold anything."""
        if results[0].shape == wanted[0].shape:
            is_padding = (given.slots < 0).repeat_interleave(given.query_start_loc.diff().long())
            results[0][pad(is_padding, (0, len(results[0]) - len(is_padding)), value=True)] = 0
        return results

    def live(self, case: Case) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """The first rows, counts, slots and float64 initial states of the sequences that have tokens and a slot.

        It holds all other slots to what they were.
        """
        given, counts = case.given, case.given.query_start_loc.diff().long()
        is_live = (given.slots >= 0) & (counts > 0)
        slots = given.slots[is_live].long() - self._first_slot(case.recipe)
        others = torch.ones(len(given.states), dtype=torch.bool).index_fill_(0, slots, False)
        if not same_bits(case.got.states[others], given.states[others]):
            is_kept = (as_bits(case.got.states) == as_bits(given.states)).index_fill_(0, slots, True)
            rule = "must keep its bits in the slots that no sequence writes"
            require("states", rule, is_kept, case.got.states, given.states)
        initial = given.states[slots].double()
        if given.has_initial_state is not None:
            initial[~given.has_initial_state[is_live]] = 0
        return given.query_start_loc[:-1][is_live].long(), counts[is_live], slots, initial

    def follow_up(self, case: Case, call: Callable[..., Case]) -> None:
        given, starts = case.given, case.given.query_start_loc
        if case.recipe.then == "alone" and "batch_invariant" in case.properties and case.recipe.B > 1:
            b = case.recipe.seed % case.recipe.B
            own, rows = slice(b, b + 1), slice(int(starts[b]), int(starts[b + 1]))
            changes = {name: getattr(given, name)[rows] for name in self.by_token}
            changes |= {"slots": given.slots[own], "query_start_loc": starts[b : b + 2] - starts[b]}
            changes |= {} if given.has_initial_state is None else {"has_initial_state": given.has_initial_state[own]}
            (name,) = self.op.results
            exact(name, getattr(call(**changes).got, name), getattr(case.got, name)[rows])
        if case.recipe.steps == "one":
            return

        def having(has_state: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
            return {} if given.has_initial_state is None else {"has_initial_state": has_state(given.has_initial_state)}

        # The same sequences go on. Then the engine has rewritten the pool, with other lengths, and then other slots.
        states = case.got.states.nan_to_num(0.0)
        self.judge(call(states=states, **having(torch.ones_like)))
        changes = {"states": states.roll(1, 0), "query_start_loc": (starts[-1] - starts).flip(0)}
        self.judge(call(**changes))
        self.judge(call(**changes, slots=given.slots.roll(1), **having(torch.logical_not)))

    def _first_slot(self, recipe: Recipe) -> int:
        """In a huge pool the slots lie around element 2^31 or 2^32."""
        if recipe.pool == "small":
            return 0
        return 2 ** (31 + recipe.Q % 2) // math.prod(self.state_shape(recipe)) + 1 - (recipe.B + recipe.spare) // 3


def _counts(recipe: Recipe) -> torch.Tensor:
    """One sequence has Q tokens. No seed changes them but for their order, so that other values fit the same memory."""
    draw, each = Draw(recipe.B + (recipe.Q << 20)), (recipe.B,)
    counts = draw.integers(1, recipe.Q, each)
    match recipe.counts:
        case "equal":
            counts.fill_(recipe.Q)
        case "mixed":  # prompts, decodes, drafts and sequences that sit out
            counts = torch.where(draw.chance(0.3, each), counts, draw.among(torch.tensor([0, 1, 1, 1, 2, 3]), each))
        case "edges":
            counts = draw.places(recipe.Q, each) + draw.integers(0, 1, each)
        case "average_one":  # as many tokens as sequences, yet no decode
            return (recipe.B - torch.arange(recipe.B) * recipe.Q).clamp(0, recipe.Q)
    counts[:1] = recipe.Q
    return counts.clamp(max=recipe.Q)
