"""The online layer's worker."""
