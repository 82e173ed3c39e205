"""Warnings that a training loop would otherwise give at every step."""

import functools

from ..utilities.exceptions import warn

# Python's own filter repeats a warning for each line that causes it, and whenever the filters change.
warn_once = functools.cache(warn)
