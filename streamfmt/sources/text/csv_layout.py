"""Finds a CSV file's delimiter, quoting and header from its first rows."""

from __future__ import annotations

import collections
import io
import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

from streamfmt.errors import InputError, OptionError
from streamfmt.format.limits import MAX_COLUMNS
from streamfmt.sources.options import ReadOptions
from streamfmt.sources.reader import AmbiguousInputError, Bad
from streamfmt.sources.text.csv_cells import is_number
from streamfmt.sources.text.csv_dialect import Dialect

_SAMPLE_ROWS = 200
_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?(?:\r\n?|\n)', re.IGNORECASE)
_NO_VALUE = {"na", "n/a", "nan", "null", "none", "-", "?"}
_USUAL_NAME = re.compile(
    r"(?i)(?:[a-z]+_)*(?:id|name|filename|path|text|sentence|caption|title|label|prompt|question|url)s?[0-9]?"
)
_YEAR = re.compile(r"\s*(?:1[89]|20|21)\d\d\s*")

_Row = tuple[int, int, list[str]]  # first line, last line, cells


@dataclass(frozen=True, slots=True)
class CsvLayout:
    """Where a file's table starts, and what its columns are called."""

    dialect: Dialect
    names: tuple[str, ...]  # "" where the header has none
    lines_above: int  # the lines before the first row of data
    title: str = ""  # what stands above the header
    doubtful: bool = False  # nothing shows that the header is not a sample
    renamed: tuple[str, ...] = ()  # the names that were numbered, since they were taken


class _Trial(NamedTuple):
    """The first rows of a file, as one dialect reads them."""

    dialect: Dialect
    rows: list[_Row]  # those that hold something
    faults: int  # rows with a misplaced quote


def find_csv_layout(head: str, whole: bool, tabs: bool, options: ReadOptions) -> CsvLayout:
    """Return the layout of the file that starts with `head`. `tabs` is set for a file named as TSV."""
    hint = _EXCEL_HINT.match(head)
    skipped = max((options.header_line or 1) - 1, 1 if hint else 0)
    text = "".join(itertools.islice(io.StringIO(head, newline=""), skipped, None))
    given = options.delimiter or (hint and hint[1])
    usual = "\t" if tabs else ","
    tried = [_try_delimiter(mark, text, skipped + 1, whole, options) for mark in given or _DELIMITERS]
    dialect, rows, _ = tried[0] if given else _most_regular(tried, usual)
    if not rows:
        if options.header_line:
            raise OptionError(f"it has no header at line {options.header_line}, which --header-line names.")
        return CsvLayout(dialect, (), skipped)
    if options.header_line == 0 or (options.names and options.header_line is None):
        return CsvLayout(dialect, _unique_names(options.names or [""] * len(rows[0][2]))[0], skipped)
    top = 0 if options.header_line else _find_header(rows)
    title = rows[0][2][0] if top else ""
    names, renamed = _unique_names(options.names or rows[top][2])
    doubtful = not options.header_line and not _is_surely_header(names, rows[top + 1 :])
    return CsvLayout(dialect, names, rows[top][1], title, doubtful, renamed)


def _try_delimiter(mark: str, text: str, line: int, whole: bool, options: ReadOptions) -> _Trial:
    """Return the trial of the likeliest dialect with this delimiter."""

    def sample(dialect: Dialect) -> _Trial:
        found = list(itertools.islice(dialect.rows(text, line), _SAMPLE_ROWS))
        if len(found) > 1 and not whole:
            del found[-1]  # it may be cut short
        rows = [(first, last, cells) for first, last, cells in found if not isinstance(cells, Bad)]
        return _Trial(dialect, [row for row in rows if "".join(row[2]).strip()], len(found) - len(rows))

    quote = None if options.quote == "none" else options.quote or '"'
    padded = mark not in " \t" and _is_padded(mark, text)
    trial = sample(Dialect(mark, quote, padded, None if options.escape == "none" else options.escape))
    if trial.faults and not options.escape and f"\\{quote}" in text:
        escaped = sample(Dialect(mark, quote, padded, "\\"))  # as Spark writes
        if not escaped.faults:
            return escaped
    if mark == "\t" and trial.faults and not options.quote:
        # Many programs write TSV with no quoting at all.
        bare = sample(Dialect(mark, None))
        if len({len(cells) for _, _, cells in bare.rows}) == 1:
            return bare
    return trial


def _is_padded(mark: str, text: str) -> bool:
    unquoted = "\n".join(re.sub(r'"[^"]*"', '"', text[:20_000]).splitlines()[:20])
    return set(re.findall(f'{re.escape(mark)}([^"\n])', unquoted)) == {" "}


def _usual_width(rows: list[_Row]) -> tuple[float, int]:
    """Return the share of rows that have the commonest number of cells, and that number."""
    widths = collections.Counter(len(cells) for _, _, cells in rows)
    count, width = max(((count, width) for width, count in widths.items()), default=(0, 1))
    return count / max(len(rows), 1), width


def _most_regular(tried: list[_Trial], usual: str) -> _Trial:
    def score(trial: _Trial) -> tuple[int, float, float, bool, int]:
        dialect, rows, faults = trial
        expected = dialect.delimiter == usual
        table = rows[_count_title_rows(rows) :]
        if not table or len(table[0][2]) == 1:
            return int(expected), 0, 0, False, 0
        share, width = _usual_width(table)
        covered = share * len(table) / (len(rows) + faults)
        # A stray delimiter in the header alone does not make a table.
        rank = 2 if width > 1 or expected else 0
        return rank, covered, share, expected and usual == "\t", width

    best, second = sorted(tried, key=score, reverse=True)[:2]
    if score(best) == score(second) and score(best)[0] and len(best.rows) > 1:
        raise AmbiguousInputError(
            f"its cells could be separated by {best.dialect.delimiter!r} or by "
            f"{second.dialect.delimiter!r}. Give --delimiter."
        )
    if not score(best)[1] and (other := next(filter(_may_have_a_title, tried), None)) and other is not best:
        raise AmbiguousInputError(
            f"it could be one column, or a title above cells separated by {other.dialect.delimiter!r}. "
            f"Give --delimiter {usual!r} for the first, or --header-line {other.rows[1][0]} for the second."
        )
    return best


def _may_have_a_title(trial: _Trial) -> bool:
    """Say if the rows below the first make a table, with no space after its delimiters as prose has."""
    table = trial.rows[1:]
    share, width = _usual_width(table)
    spaced = trial.dialect.padded or any(cell.startswith(" ") for _, _, cells in table for cell in cells[1:])
    return len(table) > 1 and share == 1 and width > 1 and not (spaced or any(map(is_number, table[0][2])))


def _count_title_rows(rows: list[_Row]) -> int:
    """Return how many of the first rows are a title or remarks."""
    wide = [row for row in rows if "".join(row[2][1:]).strip()]
    _, width = _usual_width(wide)
    top, marked = 0, False
    for (_, last, cells), (following, _, below) in itertools.pairwise(rows if wide else ()):
        lone = not "".join(cells[1:]).strip()
        remark = cells[0].startswith("#") and len(cells) != width
        unlike = lone or len(cells) != width or _heads_numbers(rows[top + 1 : top + 3])
        set_apart = following > last + 1 and unlike and not any(map(is_number, below))
        set_apart |= len(cells) != len(below) and _is_sentence_above_header(rows[top : top + 3])
        if not (lone or remark or set_apart) or is_number(cells[0]):
            break
        top += 1
        marked = marked or remark or set_apart or len(cells) > 1
    table = rows[top:]
    share, width = _usual_width(table)
    if not top or len(table) < 2 or width == 1 or share <= 0.5:
        return 0
    if marked:
        return top
    # Bare lines above a table look just like one column of text with delimiters in it.
    if len(table[0][2]) > width or any(map(is_number, table[0][2])):
        return 0
    prose = all(cell.startswith(" ") for cell in table[0][2][1:]) or (
        " " not in rows[0][2][0] and width == 2  # as "name" above "Smith,John"
    )
    return top if any(map(is_number, table[1][2])) or (share > 0.9 and not prose) else 0


def _heads_numbers(rows: list[_Row]) -> bool:
    """Say if the first row stands right above one with numbers, and has a name for each of them."""
    if len(rows) < 2 or rows[1][0] > rows[0][1] + 1:
        return False
    names = [name.strip() for name, cell in zip(rows[0][2], rows[1][2]) if is_number(cell)]
    return bool(names) and all(name and name.lower() not in _NO_VALUE for name in names)


def _is_sentence_above_header(rows: list[_Row]) -> bool:
    """Say if the first row reads like "Sales, by name", and the second like the header of the third."""
    first, second, *rest = (cells for _, _, cells in rows)
    spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
    plain = not any(cell.startswith(" ") or is_number(cell) for cell in second)
    wider = all(second) and any(len(first) < len(second) == len(third) for third in rest)
    return spaced and plain and (wider or _heads_numbers(rows[1:]))


def _find_header(rows: list[_Row]) -> int:
    top = _count_title_rows(rows)
    line, _, header = rows[top]
    body = [cells for _, _, cells in rows[top + 1 :]]
    numbers = [(index, cell.strip()) for index, cell in enumerate(header) if is_number(cell)]
    counted = len(numbers) > 1 and [cell for _, cell in numbers] == list(map(str, range(len(numbers))))
    for index, cell in () if counted else numbers:
        below = [cells[index] for cells in body if index < len(cells)]
        if _YEAR.fullmatch(cell) and not all(map(_YEAR.fullmatch, below)):
            continue
        if not below or any(map(is_number, below)):
            raise AmbiguousInputError(
                f"line {line} should be the header, but {cell!r} looks like data. If there is no header, "
                f"give --names A,B,...; if this is it, give --header-line {line}."
            )
    if len(body) > 1 and _continues_header(header, body[0], body[1]):
        raise AmbiguousInputError(
            f"the header could be line {line}, which leaves columns unnamed, or line {rows[top + 1][0]}. "
            "Give --header-line."
        )
    if len(body) > 1 and _is_sentence_above_header(rows[top : top + 3]):
        raise AmbiguousInputError(
            f"line {line} could be the header, or a title above line {rows[top + 1][0]}. Give --header-line."
        )
    return top


def _continues_header(header: list[str], second: list[str], third: list[str]) -> bool:
    unnamed = any(not name.strip() and cell.strip() for name, cell in zip(header[1:], second[1:]))
    return unnamed and not any(map(is_number, second)) and any(map(is_number, third))


def _is_surely_header(names: tuple[str, ...], body: list[_Row]) -> bool:
    """Say if a name stands above a number, or is one that columns often have."""
    numbers = any(map(is_number, body[0][2])) if body else False
    return numbers or any(map(_USUAL_NAME.fullmatch, names))


def _unique_names(cells: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names, with a number added to each repeated one, and those that got a number."""
    names = [" ".join(cell.strip().splitlines()) for cell in cells]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"it has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    taken, seen, renamed = set(names), set(), []
    for index, name in enumerate(names):
        if name and name in seen:
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            names[index] = next(candidate for candidate in numbered if candidate not in taken)
            taken.add(names[index])
            renamed.append(names[index])
        seen.add(name)
    return tuple(names), tuple(renamed)
