"""Values that sit on and beside a quantizer's rounding boundaries."""

from functools import cache

import torch

from kernproof._harness import Draw
from kernproof._harness.contracts import as_bits
from kernproof.reference.formats import Format, decode


@cache
def midpoints(of: Format) -> torch.Tensor:
    """Between each two neighbouring values of the format, from zero to its largest, in float64."""
    values = decode(torch.arange(256, dtype=torch.uint8), of).double()
    values = values[(values >= 0) & (values <= of.max)].unique()
    return (values[1:] + values[:-1]) / 2


def on_boundaries(
    draw: Draw, shape: tuple[int, int], dtype: torch.dtype, of: Format, *, exact: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows whose amax is the format's largest value times a scale, and those scales [rows, 1].

    With `exact` the scale is a power of two, and the rest are ties or one last place beside them. Without, the scale
    is any number, and they lie just outside the slack that a midpoint is given, where a sloppy division shows.
    """
    rows, width = shape
    reach = 0 if dtype == torch.float16 else 12
    scales = draw.powers_of_two(-6 - reach, -1 + reach, (rows, 1))
    if not exact:
        scales = (scales * (1 + draw.uniform((rows, 1))) * of.max).to(dtype).double() / of.max
    x = draw.among(midpoints(of), shape) * draw.signs(shape) * scales
    if exact:
        x = (as_bits(x.to(dtype)) + draw.among(torch.tensor([0, 0, -1, 1], dtype=torch.int8), shape)).view(dtype)
    else:
        x = (x * (1 + draw.signs(shape) * draw.powers_of_two(-19, -12, shape))).to(dtype)
    if rows and width:
        x.scatter_(1, draw.places(width, (rows, 1)), (of.max * scales * draw.signs((rows, 1))).to(dtype))
    return x, scales
