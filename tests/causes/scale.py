"""Imported in turn by helper.py."""

SCALE = 2
