"""The tests of reference/formats."""
