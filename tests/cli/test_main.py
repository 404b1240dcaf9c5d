"""What holds for every command: quick help, and one message for any failure."""

import errno
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from streamfmt_cli.main import main
from streamfmt_cli.shared import parse_columns, parse_storage_options

from streamfmt.errors import NotFoundError
from testbed.servers import Place
from tests.support.folders import numbered, run, write

COMMANDS = main.list_commands(None)

LIST_IMPORTS = """
import sys
from streamfmt_cli.main import main
for command in [[], *([name] for name in main.list_commands(None))]:
    main([*command, "--help"], standalone_mode=False)
print("IMPORTED", *sys.modules)
"""


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples(command):
    result = CliRunner().invoke(main, [*command.split(), "--help"])
    assert result.exit_code == 0
    assert f"  streamfmt {command}" in result.output.partition("Example")[2]


def test_help_imports_nothing_slow():
    output = subprocess.run([sys.executable, "-c", LIST_IMPORTS], capture_output=True, text=True, check=True)
    imported = set(output.stdout.partition("IMPORTED")[2].split())
    assert "click" in imported
    assert not imported & {"numpy", "torch", "fsspec", "s3fs", "pyarrow", "PIL", "ray", "tokenizers"}


def test_a_misspelt_command_is_corrected():
    result = CliRunner().invoke(main, ["convret"])
    assert result.exit_code == 2 and "Did you mean 'convert'?" in result.stderr


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (NotFoundError("It is gone."), 1, "Error: It is gone.\n"),
        (OSError(errno.ENOSPC, "No space left", "a/b"), 1, "Error: a/b: No space left.\n"),
        (KeyboardInterrupt(), 130, "\nInterrupted.\n"),
        (BrokenPipeError(), 141, ""),
    ],
)
def test_a_failure_is_one_message_unless_the_traceback_is_asked_for(monkeypatch, error, code, message):
    def fail(**options):
        raise error

    monkeypatch.setattr(main.get_command(None, "convert"), "callback", fail)
    result = CliRunner().invoke(main, ["convert"])
    assert (result.exit_code, result.stderr) == (code, message)
    if code == 1:
        assert CliRunner().invoke(main, ["--traceback", "convert"]).exception is error


def test_storage_options_are_typed_and_nested_but_secrets_stay_text():
    pairs = ("anon=True", "secret=1234", "config_kwargs.retries=3", "endpoint_url=http://a/?b=c")
    assert parse_storage_options(None, None, pairs) == {
        "anon": True,
        "secret": "1234",
        "config_kwargs": {"retries": 3},
        "endpoint_url": "http://a/?b=c",
    }


def test_a_malformed_storage_option_is_not_echoed():
    result = CliRunner().invoke(main, ["convert", "a", "b", "--storage-option", "hush-hush"])
    assert result.exit_code == 2 and "KEY=VALUE" in result.stderr and "hush" not in result.output


def test_columns_may_be_repeated_and_quoted():
    assert parse_columns(None, None, ('a, "b,c"', "d,a")) == ["a", "b,c", "d"]
    with pytest.raises(click.BadParameter):
        parse_columns(None, None, (",",))


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} DOWN" for command in ("info", "head", "verify", "prune", "plan --batch-size 1")),
        *("export DOWN", "export SET DOWN.jsonl", "merge SET DOWN", "merge DOWN NEW"),
        *("convert DOWN.jsonl NEW", "convert TEXT DOWN"),
    ],
)
def test_every_command_gives_up_on_a_store_when_told_to(s3, proxy, tmp_path, line):
    proxy.fault = lambda request: "503"
    (tmp_path / "a.txt").write_text("one")
    places = {
        "DOWN": Place(s3.url, proxy.options),
        "DOWN.jsonl": Place(f"{s3.url}/a.jsonl", proxy.options),
        "SET": write(tmp_path / "set", numbered(0, 3)),
        "NEW": tmp_path / "new",
        "TEXT": tmp_path / "a.txt",
    }
    result = run(*(places.get(word, word) for word in line.split()), "--retry-seconds", 0, status=1)
    assert "Gave up after try 1" in result.stderr
    assert "with --retry-seconds (now 0)" in result.stderr


def test_a_negative_time_to_retry_is_refused_by_the_name_of_its_option(tmp_path):
    assert "--retry-seconds=-1.0 is not" in run("info", tmp_path, "--retry-seconds", -1, status=1).stderr
