"""The tests of reference/quant."""
