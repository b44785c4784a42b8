"""The tests of reference/lora."""
