from plain_torch import quantize

import kernproof


def test_quantize():
    kernproof.assert_conforms("quant_int8", quantize)
