"""Imported by a stage that does not declare it."""

from scale import SCALE

ANSWER = 21 * SCALE
