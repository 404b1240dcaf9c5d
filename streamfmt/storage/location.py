"""Where a store lies: its URL taken apart, the names inside it, and text with its secrets left out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from streamfmt.errors import OptionError

_PROTOCOL = re.compile(r"([a-zA-Z][\w+.-]*)(://|::(?=.*://))")
_NO_CHAIN = re.compile(r"\[[\da-fA-F:]*\]|://arn:[\w-]+:s3::")  # an IPv6 address, or an ARN with no region
_FILE = re.compile(r"(?:file|local):(?://(?:localhost(?=/))?|(?=/))", re.IGNORECASE)
# What pathlib makes of a URL: it would otherwise be taken for a local folder called "s3:".
_COLLAPSED = re.compile(r"(?:s3a?|gc?s|az|abfss?|https?|memory|hf):/(?!/)")
# A password may hold a slash, but "host:8080/a@b" has no password.
_USERINFO = re.compile(r"(\w+)://([^/\s]*|[^/:\s]*:(?!\d+/|[/:])[^@\s]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?((?:(?!::)[^\s'\"])*)")
_SECRET_OPTION = re.compile("key|secret|token|pass|cred|auth|sas|connection_string|headers|cookie", re.I)
_SECRET_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN"),
    *(f"AZURE_STORAGE_{name}" for name in ("ACCOUNT_KEY", "CLIENT_SECRET", "CONNECTION_STRING", "SAS_TOKEN")),
)
# The token of "Bearer TOKEN", and the keys in Azure's connection strings and signatures.
_INNER_SECRET = re.compile(r"(?:\s|AccountKey=|\bsig=)([^\s;&]+)")
_SHORTEST_SECRET = 4  # hiding a shorter one would garble ordinary words


def redact(text: str) -> str:
    """Return `text` with the user, password and query of every URL in it left out."""

    def without_userinfo(match: re.Match[str]) -> str:
        names_container = match[1] in ("abfs", "abfss", "az") and ":" not in match[2]
        return match[0] if names_container else f"{match[1]}://"

    return _QUERY.sub(r"\1", _USERINFO.sub(without_userinfo, text))


def check_name(name: str) -> str:
    """Return `name`, if it is a relative path that stays inside a store's root."""
    if (
        not isinstance(name, str)
        or any(mark in name for mark in ("\0", "\\", "::"))
        or any(part in ("", ".", "..") for part in name.split("/"))
    ):
        raise OptionError(f'{name!r} is not a name inside the dataset. Give a relative path without "..".')
    return name


class Location:
    """A URL and its options. `root` may hold secrets; `url` never does."""

    def __init__(self, url: str | os.PathLike[str], options: Mapping[str, Any] | None) -> None:
        text = _as_text(url)
        if options is not None and not (
            isinstance(options, Mapping) and all(isinstance(key, str) for key in options)
        ):
            raise OptionError(
                f"storage_options is a {type(options).__name__}, and must be a dict with string keys, "
                'such as {"anon": True}.'
            )
        self.options = dict(options or {})
        #: Whether a request has succeeded, here or in the process that this one got the store from.
        self.has_worked = False
        self.local_root: Path | None = None
        if file := _FILE.match(text):
            text = text[file.end() :]
            # Path.as_uri() escapes a path, and fsspec does not.
            text = text if os.path.exists(text) else unquote(text)
        if match := _PROTOCOL.match(text):
            self.protocol = match[1].lower()
            self.chained = "::" in _NO_CHAIN.sub("", text)
            self.root = self.protocol + text[match.end(1) :]
            self.url = re.sub(r"(?<=[^/:])/+$", "", redact(self.root))
        else:
            self.protocol, self.chained = "file", False
            self.local_root = Path(os.path.expanduser(text)).absolute()
            self.root = self.url = str(self.local_root)

    def show(self, name: str) -> str:
        """Return the URL of a file in the store, for messages."""
        links = self.url.split("::") if self.chained else [self.url]
        inner = next((number for number, link in enumerate(links) if "://" in link), 0)
        links[inner] += name if not name or links[inner].endswith("/") else f"/{name}"
        return "::".join(links)

    def web_address(self, name: str) -> str:
        """Return the address of a file on a web server, with the root's query, which may sign it."""
        base, mark, query = self.root.partition("?")
        return f"{base.rstrip('/')}/{quote(name)}{mark}{query}" if name else self.root

    def scrub(self, text: str) -> str:
        """Return a library's or a server's words without any secret that we were given."""
        variables = [os.environ.get(name) for name in _SECRET_VARIABLES]
        secrets = {*_secrets(self.options, False), *_secrets(variables, True)}
        if self.local_root is None:
            secrets.update(match[2].partition(":")[2] for match in _USERINFO.finditer(self.root))
            secrets.update(match[2] for match in _QUERY.finditer(self.root))
        text = redact(text)
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
        return text


def _as_text(url: object) -> str:
    if isinstance(url, os.PathLike) and "://" not in str(url):
        url = os.fspath(url)
    elif isinstance(url, os.PathLike):  # a path class of a cloud library, whose fspath would download it
        url = str(url)
    if not isinstance(url, str) or not url.strip() or "\0" in url:
        shown = repr(redact(url)) if isinstance(url, str) else f"A {type(url).__name__}"
        raise OptionError(f'{shown} is not a location. Give a path, or a URL such as "s3://bucket/data".')
    if _COLLAPSED.match(url):
        raise OptionError(
            f'The URL starts with "{url.partition(":")[0]}:/" and needs two slashes there. '
            "Give it as a string: pathlib.Path drops the second slash."
        )
    return url


def _secrets(value: object, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_OPTION.search(str(key))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield value
        yield from _INNER_SECRET.findall(value)
