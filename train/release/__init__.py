"""Writes, retrains, gates and publishes bundles."""
