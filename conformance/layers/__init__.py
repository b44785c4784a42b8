"""The tests of reference/layers."""
