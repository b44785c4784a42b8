"""kernproof check --op quant_int8 --impl examples/c_kernel.py:quantize

It takes `out`, so it writes into guarded buffers, and it declares the one dtype and layout that it handles.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import kernproof

with tempfile.TemporaryDirectory() as folder:
    built = Path(folder, "c_kernel.so")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-lm", "-o", built], check=True)
    library = ctypes.CDLL(built)
library.quantize.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2


@kernproof.declare(dtypes="f32", contiguous=True)
def quantize(x, out):
    codes, scales = out
    library.quantize(x.data_ptr(), codes.data_ptr(), scales.data_ptr(), *x.shape)
