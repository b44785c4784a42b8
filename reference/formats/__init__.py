"""Number formats as data, with rounding, encoding and decoding that do not depend on torch's casts."""

from kernproof.reference.formats.catalog import (
    E2M1,
    E4M3FN,
    E4M3FNUZ,
    E5M2,
    E8M0,
    FORMATS,
    INT4,
    INT8,
    UINT4,
    UINT4B8,
    FloatFormat,
    Format,
    IntFormat,
    format_of,
)
from kernproof.reference.formats.decoding import decode
from kernproof.reference.formats.encoding import encode
from kernproof.reference.formats.rounding import round_to

__all__ = [
    "E2M1",
    "E4M3FN",
    "E4M3FNUZ",
    "E5M2",
    "E8M0",
    "FORMATS",
    "INT4",
    "INT8",
    "UINT4",
    "UINT4B8",
    "FloatFormat",
    "Format",
    "IntFormat",
    "decode",
    "encode",
    "format_of",
    "round_to",
]
