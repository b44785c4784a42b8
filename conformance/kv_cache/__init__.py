"""The tests of reference/kv_cache."""
