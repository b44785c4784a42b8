"""A failure as a script that needs no kernproof, to attach to a bug report."""
