"""Tests of the ops between a decoder layer's products."""
