"""Describes the public interface, and finds where a later one breaks a program written against it."""

import importlib
import inspect
import re
from importlib import metadata
from pathlib import Path

import click

import streamfmt as sf
from streamfmt import errors
from streamfmt.media.decoder import Decoder

INTEGRATIONS = {
    "accelerate": ["prepare_loader"],
    "transformers": ["StreamingTrainer", "StreamingTrainerMixin", "causal_lm_collate"],
}
PROTOCOLS = {"__init__", "__len__", "__iter__", "__getitem__", "__getitems__", "__enter__", "__exit__"}
REQUIRED = "required"


def describe(scratch):
    """Return the interface of the installed streamfmt. `scratch` is an empty folder."""
    return {
        "names": _names(),
        "attributes": _attributes(scratch),
        "errors": _errors(),
        "commands": _commands(),
        "variables": _variables(),
    }


def describe_parameters(function):
    """Return each parameter's default, and the ways in which it can be given."""
    described = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {}
        elif parameter.name != "self":
            described[parameter.name] = {
                "default": REQUIRED if parameter.default is parameter.empty else repr(parameter.default),
                **({} if parameter.kind is parameter.KEYWORD_ONLY else {"place": place}),
                **({} if parameter.kind is parameter.POSITIONAL_ONLY else {"keyword": True}),
            }
    return {"parameters": described}


def _describe_class(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("streamfmt")]
    members = {}
    # A decoder's methods are for the loader. Users only construct it.
    for name in (
        ["__init__"] if issubclass(cls, Decoder) else sorted({name for base in own for name in vars(base)})
    ):
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(cls, name)
            if inspect.isfunction(member):
                members[name] = describe_parameters(member)
    bases = [base.__name__ for base in cls.__mro__ if base.__name__ in ("Dataset", "Trainer")]
    return {"methods": members, "bases": bases}


def _names():
    public = {name: getattr(sf, name) for name in sf.__all__}
    for module, names in INTEGRATIONS.items():
        imported = importlib.import_module(f"streamfmt.integrations.{module}")
        public |= {f"integrations.{module}.{name}": getattr(imported, name) for name in names}
    return {
        name: _describe_class(value) if inspect.isclass(value) else describe_parameters(value)
        for name, value in public.items()
    }


def _attributes(scratch):
    """Those of instances, so that a property may become a plain attribute, or the other way round."""
    report = sf.optimize(int, ["1", "x"], scratch / "numbers", 0, on_error="skip", progress=False)
    with sf.Writer(scratch / "numbers", mode="append") as writer:
        writer.write(2)
    dataset = sf.StreamingDataset(scratch / "numbers")
    loader = sf.StreamingDataLoader(dataset)
    instances = {
        "report": report,
        "writer": writer,
        "image": sf.Image(b"bytes"),
        "dataset": dataset,
        "mixture": sf.CombinedStreamingDataset([dataset]),
        "loader": loader,
    }
    public = {key: [name for name in dir(value) if name[0] != "_"] for key, value in instances.items()}
    # These two have further attributes, which the docs do not name.
    public["failure"] = [name for name in ("error", "input") if hasattr(report.failures[0], name)]
    public["loader.sampler"] = [name for name in ("set_epoch",) if hasattr(loader.sampler, name)]
    return public | {"loader.stats()": sorted(loader.stats())}


def _errors():
    return {
        name: [base.__name__ for base in cls.__mro__[1:-1]]
        for name, cls in vars(errors).items()
        if inspect.isclass(cls) and issubclass(cls, Exception) and not name.startswith("_")
    }


def _describe_command(command):
    """Describe arguments by their place, and options under each of their spellings."""
    described = {}
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        info = parameter.to_info_dict()
        facts = {
            "default": REQUIRED if info["required"] else repr(info["default"]),
            "values": 0 if info.get("is_flag") else info["nargs"],
            **({"repeats": True} if info["multiple"] else {}),
            **({"choices": list(info["type"]["choices"])} if "choices" in info["type"] else {}),
        }
        if parameter in arguments:
            described[f"argument {arguments.index(parameter) + 1}"] = facts
        else:
            described |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
    return {"parameters": described}


def _commands():
    group = metadata.entry_points(group="console_scripts")["streamfmt"].load()
    context = click.Context(group)
    commands = {
        f"streamfmt {name}": group.get_command(context, name) for name in group.list_commands(context)
    }
    return {name: _describe_command(command) for name, command in {"streamfmt": group, **commands}.items()}


def _variables():
    sources = (path.read_text(encoding="utf-8") for path in Path(sf.__file__).parent.rglob("*.py"))
    return sorted({name for text in sources for name in re.findall(r'"(STREAMFMT_\w+)"', text)})


def find_breaks(released, present, path=()):
    """Return what was removed or changed, and each new parameter that a caller would have to give."""
    where = " > ".join(path)
    if isinstance(released, list):
        return [f"{where} > {item} is gone" for item in released if item not in present]
    if not isinstance(released, dict):
        is_kept = present == released or released == REQUIRED
        return [] if is_kept else [f"{where} was {released}, and is {present}"]
    breaks = find_breaks(list(released), present, path)
    for name, value in present.items():
        if name in released:
            breaks += find_breaks(released[name], value, (*path, name))
        elif path[-1:] == ("parameters",) and value.get("default") == REQUIRED:
            breaks.append(f"{where} > {name} is new and required")
    return breaks
