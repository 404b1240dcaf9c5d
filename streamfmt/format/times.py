"""Dates and times with their zones, to and from plain values."""

from __future__ import annotations

import contextlib
import datetime as dt
import re
import zoneinfo
from typing import Any, TypeVar

from streamfmt.errors import UnsupportedValueError

Moment = TypeVar("Moment", dt.datetime, dt.time)

_MICROSECOND = dt.timedelta(microseconds=1)

# A zone's name becomes a path, or a module of the tzdata package.
_ZONE = re.compile(r"[A-Za-z][A-Za-z0-9_+-]{0,39}(/[A-Za-z][A-Za-z0-9_+-]{0,39}){0,3}")


def to_fields(moment: dt.datetime | dt.time) -> list[Any]:
    """Return the wall-clock time, its fold, its UTC offset in microseconds and its zone's name."""
    offset = moment.utcoffset()
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, zoneinfo.ZoneInfo) else None
    if moment.tzinfo is not None and not (zone and _ZONE.fullmatch(zone)):
        # Python holds a time that its zone repeats or skips unequal to every time of another zone.
        if offset is None or moment.replace(fold=1 - moment.fold).utcoffset() != offset:
            raise UnsupportedValueError(
                f"this {type(moment).__name__} has no single offset in the zone {moment.tzinfo!r}. "
                "Use zoneinfo.ZoneInfo(name), or UTC."
            )
        zone = None
    microseconds = None if offset is None else offset // _MICROSECOND
    return [moment.replace(tzinfo=None).isoformat(), moment.fold, microseconds, zone]


def from_fields(kind: type[Moment], fields: list[Any]) -> Moment:
    """Return the moment that `to_fields` described."""
    text, fold, microseconds, zone = fields
    offset = None if microseconds is None else microseconds * _MICROSECOND
    moment = kind.fromisoformat(text).replace(fold=fold)
    if zone is not None and _ZONE.fullmatch(zone):
        # This machine may lack the zone, or have other rules for it. The instant must not move.
        with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, OSError, ValueError):
            zoned = moment.replace(tzinfo=zoneinfo.ZoneInfo(zone))
            if zoned.utcoffset() == offset:
                return zoned
    return moment.replace(tzinfo=None if offset is None else dt.timezone(offset))
