"""The tests of the quantized matrix products."""
