"""A cached property that takes no lock.

Python 3.11's holds one lock for all the instances of a class. Threads queue on it, and a worker that is
forked while a reading thread holds it would wait for ever.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property:
        """Computes an attribute on first use. Two threads may both compute it, and get the same value."""

        def __init__(self, compute):
            self._compute = compute
            functools.update_wrapper(self, compute)

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
