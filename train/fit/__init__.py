"""Trains members and calibrates them."""
