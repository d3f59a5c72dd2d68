"""Measures bundles through the serving code."""
