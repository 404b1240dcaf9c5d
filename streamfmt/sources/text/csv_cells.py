"""What the cells of a CSV file look like, and how they become values."""

from __future__ import annotations

import datetime
import decimal
import math
import re
from collections.abc import Callable, Collection
from typing import Any

_SPACES = " \u00a0\u202f'’"  # between thousands
_WHOLE = "(?:0|[1-9][0-9]*)"
_LEAD = "[1-9][0-9]{0,2}"
_EXPONENT = "(?:[eE][-+]?[0-9]{1,3})"


def _number(mark: str, other: str) -> str:
    """Return the pattern of numbers that are sure to have `mark` as their decimal mark."""
    return (
        rf"(?:{_WHOLE}\{mark}[0-9]+|\{mark}[0-9]+){_EXPONENT}?"
        rf"|{_LEAD}(?:[{other}{_SPACES}][0-9]{{3}})+\{mark}[0-9]+"
    )


# A cell's look is the name of the first pattern that matches it.
# Any other cell is "text": so are 007 and +4930123456.
_LOOKS = {
    "int": "[1-9][0-9]{0,14}|0",
    "long": "[1-9][0-9]{15,999}",  # a float would lose digits
    "three_after_point": rf"{_LEAD}\.[0-9]{{3}}",
    "three_after_comma": rf"{_LEAD},[0-9]{{3}}",
    "point": _number(".", ","),
    "comma": _number(",", "."),
    "grouped_by_commas": rf"{_LEAD}(?:,[0-9]{{3}}){{2,}}",
    "grouped_by_points": rf"{_LEAD}(?:\.[0-9]{{3}}){{2,}}",
    "grouped_by_spaces": rf"{_LEAD}(?:[{_SPACES}][0-9]{{3}})+",
    "exponent": rf"[1-9]{_EXPONENT}|{_WHOLE}[eE][-+][0-9]{{1,3}}",
    "special": "(?i:nan|inf|infinity)",
}
_LOOK = re.compile(
    r"\s*(?:(?P<empty>)|(?P<bool>(?i:true|false))|(?:[-−]|\+(?![0-9 ]{7,}$))?(?:"
    + "|".join(f"(?P<{name}>{pattern})" for name, pattern in _LOOKS.items())
    + r"))\s*"
)
_SIGNED_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?:{_LEAD}(?:[{other}{_SPACES}][0-9]{{3}})+|[^{other}{_SPACES}_]*?)(?:\{mark}\w*[-+]?\d*)?"
    )
    for mark, other in (".,", ",.")
}
_LONGEST = 1100


def look(cell: str) -> str:
    """Return "empty", "bool", "text" or the kind of number that the cell seems to be."""
    match = _LOOK.fullmatch(cell) if len(cell) < _LONGEST else None
    name = match.lastgroup if match else None
    if name in ("point", "comma", "exponent") and ("e" in cell or "E" in cell) and _out_of_range(cell):
        return "text"
    return name or "text"


def is_number(cell: str) -> bool:
    return look(cell) not in ("empty", "bool", "text", "special")


def _out_of_range(cell: str) -> bool:
    exact = decimal.Decimal(cell.replace(",", ".").replace("−", "-"))
    return math.isinf(exact) or (exact != 0 and float(exact) == 0)


def parser(type_name: str, mark: str, nulls: Collection[str]) -> Callable[[str], Any]:
    """Return a function from a cell to its value, which raises ValueError if it has none."""
    if type_name == "str":
        return (lambda cell: None if cell.strip() in nulls else cell) if nulls else str
    plain = str.maketrans({mark: ".", "−": "-"} | dict.fromkeys(_SPACES + ".,".replace(mark, "")))

    def digits(cell: str) -> str:
        if not _SIGNED_NUMBER[mark].fullmatch(cell):
            raise ValueError(cell)
        return cell.translate(plain)

    conversions: dict[str, Callable[[str], Any]] = {
        "int": lambda cell: _parse_int(digits(cell)),
        "float": lambda cell: float(digits(cell)),
        "decimal": lambda cell: _parse_decimal(digits(cell)),
        "bool": _parse_bool,
        "date": datetime.date.fromisoformat,
        "datetime": datetime.datetime.fromisoformat,
    }
    convert = conversions[type_name]

    def parse(cell: str) -> Any:
        cell = cell.strip()
        return convert(cell) if cell and cell not in nulls else None

    def parse_quickly(cell: str) -> Any:
        try:
            return parse(cell) if "_" in cell else builtin(cell)
        except ValueError:
            return parse(cell)

    builtin = int if type_name == "int" else float
    builtin_fits = type_name == "int" or (type_name == "float" and mark == ".")
    return parse_quickly if builtin_fits and not nulls else parse


def _parse_int(text: str) -> int:
    whole, _, fraction = text.partition(".")
    return int(text if fraction.strip("0") else whole)


def _parse_decimal(text: str) -> decimal.Decimal:
    try:
        return decimal.Decimal(text)
    except decimal.InvalidOperation as error:
        raise ValueError(text) from error


def _parse_bool(cell: str) -> bool:
    word = cell.lower()
    if word in ("true", "1", "yes"):
        return True
    if word in ("false", "0", "no"):
        return False
    raise ValueError(cell)
