"""The tests of reference/fake_quant."""
