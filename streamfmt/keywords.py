"""Explains an unknown keyword, which is often one that another library takes in that place."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import ParamSpec

from streamfmt.errors import OptionError
from streamfmt.options import suggest

P = ParamSpec("P")

#: Other libraries give these to the dataset.
LOADER_KEYWORDS = dict.fromkeys(
    ("shuffle", "seed", "batch_size", "drop_last", "rank", "world_size"),
    "Give it to StreamingDataLoader, which owns the order.",
)


def explain_keywords(advice: Mapping[str, str]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Make a constructor refuse an unknown keyword with its `advice`, or else with the keywords it knows."""

    def decorate(init: Callable[P, None]) -> Callable[P, None]:
        owner, known = init.__qualname__.partition(".")[0], list(inspect.signature(init).parameters)[1:]

        @functools.wraps(init)
        def checked(*args: P.args, **kwargs: P.kwargs) -> None:
            for name in kwargs:
                if name not in known:
                    hint = advice.get(name) or f"{suggest(name, known)} It takes {', '.join(known)}."
                    raise OptionError(f"{owner} has no option {name!r}. {hint.lstrip()}")
            init(*args, **kwargs)

        return checked

    return decorate
