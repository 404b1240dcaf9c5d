"""The `streamfmt` command: finds each subcommand, and turns failures into one message."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO, cast

import click

from streamfmt import __version__
from streamfmt.control_codes import without_codes
from streamfmt.errors import StreamfmtError, options_named
from streamfmt.options import suggest

from .display import SafeOutput

# The summaries live here so that `streamfmt --help` imports no command.
_COMMANDS = {
    "convert": "Turn files, folders or URLs into a dataset.",
    "info": "Show a dataset's columns, counts, sizes and versions.",
    "head": "Print the first samples.",
    "show": "Write a page of samples: images, text, sound and video.",
    "verify": "Check every stored byte, and name each damaged file.",
    "merge": "Join datasets without recompressing them.",
    "export": "Write a dataset as JSON Lines or Parquet.",
    "prune": "Delete what dead writers left behind.",
    "cache": "Show or clear the download cache.",
    "plan": "Show what a training job would read.",
}

# The command's words for each option that an error can name.
_FLAGS = {
    "block_bytes": "--block-bytes",
    "chunk_bytes": "--chunk-bytes",
    "compression": "--compression",
    'mode "append"': "--mode append",
    'mode "overwrite"': "--mode overwrite",
    "num_workers": "--workers",
    "resume=False": "--restart",
    "retry_seconds": "--retry-seconds",
    "retry_seconds= (now": "--retry-seconds (now",
    "storage_options": "--storage-option",
    "version": "--version",
    "with resume=True": "",  # convert resumes by itself
}

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Commands(click.Group):
    """A group that imports a command only to run it."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            command: click.Command = importlib.import_module(f".{cmd_name}", __package__).command
            return command
        if not ctx.resilient_parsing and not cmd_name.startswith("-"):
            ctx.fail(f"No such command {cmd_name!r}.{suggest(cmd_name, _COMMANDS)}")
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        _, command, rest = super().resolve_command(ctx, args)
        return args[0], command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(), _showing_codes_as_text():
                warnings.showwarning = _show_warning
                result = super().invoke(ctx)
            # Left to the interpreter's exit, a failed flush would print a traceback.
            sys.stdout.flush()
            return result
        except click.ClickException as error:
            vars(error)["message"] = without_codes(error.message)  # the attribute is typed as final
            raise
        except (StreamfmtError, OSError, KeyboardInterrupt) as error:
            if ctx.params["traceback"]:
                raise
            if isinstance(error, KeyboardInterrupt):
                click.echo("\n".join(["\nInterrupted.", *getattr(error, "__notes__", ())]), err=True)
                ctx.exit(_INTERRUPTED)
            _drop_unwritable_output()
            if isinstance(error, BrokenPipeError):
                ctx.exit(_PIPE_CLOSED)
            raise click.ClickException(without_codes(_describe(error))) from error


@contextlib.contextmanager
def _showing_codes_as_text() -> Iterator[None]:
    """Escape the control codes in what a command prints, and in what the library logs.

    Standard error itself is not wrapped, since progress bars need their codes.
    """
    previous, logging.lastResort = logging.lastResort, logging.StreamHandler(SafeOutput(sys.stderr))
    logging.lastResort.setLevel(logging.WARNING)
    try:
        with contextlib.redirect_stdout(cast(TextIO, SafeOutput(sys.stdout))):
            yield
    finally:
        logging.lastResort = previous


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and not isinstance(error, StreamfmtError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return _with_flags(error)


def _with_flags(error: Exception) -> str:
    """Return an error's message, with the command's flags in place of the options that it names."""
    message = f" {error}"  # an option follows a space, which sets it apart from a folder of that name
    for option in options_named(error):
        flag = _FLAGS.get(option, option)
        if option.startswith("identity['"):  # convert keeps its own options there
            flag = option.removeprefix("identity['").removesuffix("']")
        message = message.replace(f" {option}", f" {flag}".rstrip())
    return message[1:]


def _drop_unwritable_output() -> None:
    """Point standard output at /dev/null if it cannot be flushed, so that Python exits quietly."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    text = message if isinstance(message, str) else _with_flags(message)
    click.echo(without_codes(f"Warning: {text}"), err=True)


@click.group(
    "streamfmt",
    cls=_Commands,
    # With no "color", click would drop some codes from a name where they should be shown.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "color": True},
    epilog="""\b
Examples:
  streamfmt convert reviews.jsonl.gz data/reviews
  streamfmt convert photos/ s3://bucket/photos
  streamfmt info s3://bucket/photos
  streamfmt head data/reviews

"streamfmt COMMAND --help" shows a command's options and examples.""",
)
@click.version_option(__version__, prog_name="streamfmt", message="%(prog)s %(version)s")
@click.option("--traceback", is_flag=True, help="Show an error's traceback, for a bug report.")
def main(traceback: bool) -> None:
    """Make, inspect and maintain streamfmt datasets."""


if __name__ == "__main__":
    main()
