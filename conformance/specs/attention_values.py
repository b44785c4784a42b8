"""Keys, values and queries that make attention's faults show."""

import math

import torch

from kernproof._harness import Draw, Recipe
from kernproof.conformance.specs import kv_caches as caches
from kernproof.conformance.specs.product_values import tiny_and_huge
from kernproof.reference.formulas.kv_cache.attention import first_seen
from kernproof.reference.formulas.kv_cache.pages import Pages

PATTERNS = (
    *("normal", "needles", "edges", "pairs", "peaked", "shifted", "flat", "subnormal", "nonfinite"),
    *("sink", "counts", "tail", "sunken"),
)
SCALES = {"default": None, "one": 1.0, "small": 0.03, "zero": 0.0, "negative": -0.2, "deepseek": 0.1352}
_FIRST_OF_KEYS = {"shifted": 4.0, "sink": 0.0, "tail": 0.0, "sunken": 64.0}


def first_key(recipe: Recipe, position: torch.Tensor) -> torch.Tensor:
    return first_seen(position.clamp(min=0), recipe.window or None, recipe.chunk or None)


def starts_of(counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def _tiny_and_huge(recipe: Recipe) -> tuple[float, float]:
    """Both the query and the cache must hold them."""
    return tiny_and_huge(torch.float16 if caches.cache_dtype(recipe) == torch.float16 else recipe.torch_dtype())


def fill(recipe: Recipe, draw: Draw, pages: Pages, is_keys: bool, is_values: bool) -> None:
    """Ordinary numbers in every slot. A cache of plain floats has them already."""
    if not pages.storage.format and recipe.values not in (*_FIRST_OF_KEYS, "subnormal", "nonfinite", "counts"):
        return
    blocks, size = pages.data.shape[:2]
    step = max(2**20 // (size * recipe.H * recipe.D), 1)
    for slots in torch.arange(blocks * size).split(step * size):
        x = draw.normal((len(slots), recipe.H, recipe.D))
        if is_values and recipe.values in ("counts", "tail", "sunken"):  # whole, and with a mean that is not zero
            x = x.round_().add_(4.0)
        if is_keys and recipe.values in _FIRST_OF_KEYS:
            x[:, :, 0] = _FIRST_OF_KEYS[recipe.values]
        if recipe.values == "subnormal":  # all keys, and every other element of a value
            x[:, :, :: 1 if is_keys else 2] *= _tiny_and_huge(recipe)[0]
        if recipe.values == "nonfinite":
            x[:, :, draw.integer(0, recipe.D - 1)][draw.chance(0.4 / max(recipe.L, 2), x.shape[:2])] = math.nan
        pages.write(slots // size, slots % size, x)


def plant_sinks(recipe: Recipe, keys: Pages, values: Pages, table: torch.Tensor, tokens: torch.Tensor) -> None:
    """One token takes most of each sequence's weight. Its value is 0, so the result is all the faint tail's."""
    block = table.gather(1, (tokens // recipe.size)[:, None])[:, 0]
    sink = torch.zeros(recipe.B, recipe.H, recipe.D)
    values.write(block, tokens % recipe.size, torch.zeros(recipe.B, recipe.H, caches.of_values(recipe).D))
    sink[:, :, 0] = 4.0
    keys.write(block, tokens % recipe.size, sink)


def query_counts(recipe: Recipe, draw: Draw, lengths: torch.Tensor) -> torch.Tensor:
    counts = torch.full_like(lengths, recipe.Q)
    if recipe.phase == "mixed":  # chunks, decodes and sequences that sit out. The longest sequence keeps all Q
        kinds = torch.stack([counts * 0, counts * 0 + 1, draw.integers(1, recipe.Q, counts.shape), counts])
        counts = torch.where(lengths == recipe.L, counts, kinds.gather(0, draw.integers(0, 3, (1, recipe.B)))[0])
    if recipe.phase == "chunk" and recipe.B:  # one chunk of a prompt among decodes, so the mean says little
        counts = torch.ones_like(lengths).index_fill_(0, lengths.argmax(), recipe.Q)
    if recipe.phase == "drafts":  # and as many empty sequences as make it one query for each, on average
        counts = (recipe.B - torch.arange(recipe.B) * recipe.Q).clamp(0, recipe.Q)
    return counts if recipe.mask == "none" else torch.where(lengths > 0, counts.minimum(lengths), counts)


def aimed_queries(
    recipe: Recipe,
    draw: Draw,
    keys: Pages,
    table: torch.Tensor,
    lengths: torch.Tensor,
    counts: torch.Tensor,
    listed: torch.Tensor | None = None,
) -> torch.Tensor:
    """A bound is loose for a long average, so most patterns give a few keys all the weight.

    `listed` has the tokens that each query sees, if it does not see a range.
    """
    shape = (int(counts.sum()), recipe.H * recipe.group)
    query, scale = draw.normal((*shape, recipe.D)).double(), SCALES[recipe.scale] or recipe.D**-0.5
    match recipe.values:
        case "flat" | "counts":
            return query * 0
        case "tail":
            query *= 0.125 / abs(scale) / math.sqrt(recipe.D)
            query[:, :, 0] = (
                draw.among([max(recipe.L, 4).bit_length() // 2 + 1, 11.0, 13.0, 16.0, 21.0], shape) / 4 / scale
            )
            return query
        case "sunken":  # every score is below the finite numbers that kernels start their maximum at
            query *= 0
            query[:, :, 0] = draw.among([-6e4, -6e4, -1.3e5, -2e6], shape) / _FIRST_OF_KEYS["sunken"] / scale
            return query.clamp(-60000, 60000)
        case "peaked":
            return query * 8
        case "shifted":  # all of a row's scores are beyond the range of exp, or below any stand-in for -inf
            query[:, :, 0] = draw.among([40.0, -40.0, -40.0, -4000.0 / max(1, recipe.D // 8)], shape) / scale
            return query.clamp(-60000, 60000)
        case "sink" if recipe.L and recipe.B:  # the first key scores 85 above the rest, whose weights are near 2^-126
            blocks = table[:, 0].unique()
            sinks = keys.read(blocks, blocks * 0).float().index_fill(2, torch.tensor(0), 4.0)
            keys.write(blocks, blocks * 0, sinks)
            query[:, :, 0] = 85 / 4 / scale
        case "needles" | "edges" | "pairs" | "subnormal" if recipe.L:
            sequence = torch.repeat_interleave(counts)[:, None]
            end = lengths[sequence]
            own = end - (starts_of(counts)[sequence + 1] - torch.arange(shape[0])[:, None])
            own = end - 1 if recipe.mask == "none" else own
            first = first_key(recipe, own)
            head = torch.arange(shape[1]) // recipe.group

            def needle() -> torch.Tensor:
                """For each row, a key: one of those at the ends of its view, just outside it, or anywhere in it."""
                token = first + draw.places(recipe.L, shape) % (own - first + 1).clamp(min=1)
                if listed is not None:  # padding aims at the greatest instead
                    token = listed.gather(1, draw.places(listed.shape[1], shape))
                    token = token.where(token >= 0, listed.amax(1, keepdim=True))
                if recipe.values == "edges":
                    token = torch.where(draw.chance(0.5, shape), own + 1, first) - draw.integers(0, 1, shape)
                token = token.clamp(0, recipe.L - 1)
                slots, inverse = (table[sequence, token // keys.size] * keys.size + token % keys.size).unique(
                    return_inverse=True
                )
                return keys.read(slots // keys.size, slots % keys.size)[inverse, head].double()

            if recipe.values == "subnormal":
                return needle().sign() * math.copysign(_tiny_and_huge(recipe)[1], scale)
            aimed = needle() + needle() if recipe.values == "pairs" else needle()
            return aimed * math.copysign(2.0 ** round(math.log2(32 / abs(scale) / recipe.D)), scale)
    return query
