"""The ops of a decoder layer that lie between its products."""
