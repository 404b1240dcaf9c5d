"""How raw input is to be read. Each field is the `streamfmt convert` option of the same name."""

from __future__ import annotations

from dataclasses import dataclass, field

FORMATS = (
    *("jsonl", "json", "csv", "tsv", "text"),
    *("parquet", "arrow", "npy"),
    *("images", "audio", "videos", "files"),
    *("webdataset", "mds", "litdata"),
    *("megatron", "tokens"),
)
CELL_TYPES = ("str", "int", "float", "bool", "decimal", "date", "datetime")
SPLITS = ("line", "paragraph", "row", "file")
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
LABELS = ("top", "parent", "none")

#: A record of text is held in memory several times over while it is parsed.
MAX_RECORD_SIZE = 64 << 20


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about the input. An option that is None is detected from the files."""

    format: str | None = None
    columns: list[str] | None = None
    subset: str | None = None
    arrays: bool = False
    max_side: int | None = None
    max_record_size: int = MAX_RECORD_SIZE
    encoding: str | None = None
    split: str | None = None
    labels: str | None = None
    classes_from: str | None = None
    pair: list[str] | None = None
    files: tuple[str, ...] = ()
    allow_outside: bool = False
    json_key: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    escape: str | None = None
    keep_crlf: bool = False
    decimal: str | None = None
    header_line: int | None = None
    names: list[str] | None = None
    type: dict[str, str] = field(default_factory=dict)
    null: tuple[str, ...] = ()
    tokenize: str | None = None
    chat: bool = False
    split_special_tokens: bool = False
    text_column: str | None = None
    eos_token: str | None = None
    token_dtype: str | None = None
