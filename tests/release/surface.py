"""Describes the public surface as plain data, and finds what a later surface breaks.

A result is listed under the call that makes it, so its class may move or be renamed.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path
from unittest import mock

import lensvllm
import lensvllm.cli
import lensvllm.errors
import lensvllm.reference
from lensvllm.server import middleware
from lensvllm.server.routes import routes
from lensvllm.server.settings import flag_parser

SAMPLE = Path(__file__).parents[2] / "notebooks" / "data" / "sample.zarr"
PROTOCOLS = {"__bool__", "__call__", "__getitem__", "__iter__", "__len__", "_repr_html_"}
BUILT_BY_USERS = {
    *("Ablate", "AblateFeature", "BiasRouter", "Clamp", "ClampFeature", "ForceRouting", "Hook"),
    *("Intervention", "MaskExperts", "Patch", "SAE", "ScaleExperts", "Steer", "SteerFeature"),
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def results():
    """Each result and accessor: a real one from the sample trace, or else its class."""
    trace = lensvllm.open_trace(SAMPLE)
    comparison = _returned_by(lensvllm.compare)
    explorer = trace.explore(panels="text")
    annotated = (
        "activation_ranges",
        "batch_sensitivity",
        "check",
        "compare",
        "describe",
        "estimate_cost",
        "intervene",
        "knock_out",
        "open_ranges",
        "patching_sweep",
    )
    return {
        **{f"{name}()": _returned_by(getattr(lensvllm, name)) for name in annotated},
        "compare().changed_token": _returned_by(comparison.changed_token),
        "compare().first_difference": _returned_by(comparison.first_difference),
        "open_ranges().plot": _class_named("RangePlots"),
        "Hook(fn).rows": _class_named("Rows"),
        "trace": trace,
        "trace.activations": trace.activations,
        "trace.batches()": trace.batches(layer=int(trace.dataset.layer[0])),
        "trace.cost()": trace.cost(peak_flops=1e12, peak_bandwidth=1e11),
        "trace.experts": trace.experts,
        "trace.explore()": explorer,
        "trace.explore().focus": explorer.focus,
        "trace.plot": trace.plot,
        "trace.rules[layer]": next(iter(trace.rules.values())),
        "trace.vocabulary": trace.vocabulary,
        "trace.widgets": trace.widgets,
    }


def describe():
    """The surface of the lensvllm that is imported, as one entry for each public name."""
    surface = {}
    for module in (lensvllm, lensvllm.reference):
        for name in module.__all__:
            surface |= describe_export(f"{module.__name__}.{name}", getattr(module, name))
    for name, value in vars(lensvllm.errors).items():
        if inspect.isclass(value) and issubclass(value, BaseException):
            surface |= describe_export(f"lensvllm.errors.{name}", value)
    for name, result in results().items():
        surface |= describe_members(name, result)
    return surface | describe_command("$ lensvllm", _parser()) | describe_server()


def describe_server():
    """The flags of ``lensvllm serve``, its own routes, and those under a block's URL."""
    paths = [f"{method} {one.path}" for one in routes(None) for method in sorted(one.methods)]
    paths += [f"POST {middleware._PREFIX}{{name}}{path}" for path in middleware._RUNNING]
    flags = describe_command("$ lensvllm serve", flag_parser())
    del flags["$ lensvllm serve"]
    return flags | {path: {"kind": "route"} for path in paths}


def describe_export(name, value):
    if not inspect.isclass(value):
        return {name: _function(value)}
    if issubclass(value, BaseException):
        return {name: {"kind": "error", "bases": [base.__name__ for base in value.__mro__[1:-1]]}}
    if value is lensvllm.Trace:
        return {name: {"kind": "class"}}
    # A result's constructor is private.
    is_result = name.startswith("lensvllm.") and value.__name__ not in BUILT_BY_USERS
    constructor = {} if is_result else _function(value)
    return {name: constructor | {"kind": "class"}} | describe_members(name, value)


def describe_members(name, result):
    """The attributes and methods that lensvllm defines on an object or a class."""
    cls = result if inspect.isclass(result) else type(result)
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("lensvllm")]
    inherited = {member for base in foreign for member in vars(base)}
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    members = {}
    for member in sorted({*dir(result), *fields}):
        is_private = member.startswith("_") and member not in PROTOCOLS
        if is_private or member in inherited:
            continue
        if isinstance(inspect.getattr_static(cls, member, None), classmethod):
            continue  # a constructor
        # `result` may make its members on demand, as trace.widgets does.
        is_declared = member in fields or hasattr(cls, member)
        value = getattr(cls, member, None) if is_declared else getattr(result, member)
        if member in fields or not callable(value):
            members[f"{name}.{member}"] = {"kind": "attribute"}
        elif member in PROTOCOLS:
            members[f"{name}.{member}"] = {"kind": "function"}
        else:
            takes_self = inspect.isfunction(inspect.getattr_static(cls, member, None))
            members[f"{name}.{member}"] = _function(value, skip=int(takes_self))
    return members


def describe_command(name, parser):
    """A command with its positional arguments, and an entry for each flag and subcommand."""
    surface = {name: {"kind": "command", "arguments": []}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subcommand in action.choices.items():
                surface |= describe_command(f"{name} {word}", subcommand)
            continue
        entry = {
            "kind": type(action).__name__.strip("_"),
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for spelling in action.option_strings or [action.dest]:
            surface[f"{name} {spelling}"] = entry
        if not action.option_strings:
            default = {} if action.required else {"default": repr(action.default)}
            argument = {"name": action.dest, "kind": "POSITIONAL_ONLY"} | default
            surface[name]["arguments"].append(argument)
    return surface


def breaks(released, current):
    """A sentence for each change that could break code written for the released surface."""
    found = []
    for name, old in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        new = current[name]
        for key, was in old.items():
            now = new.get(key)
            if key == "arguments":
                found += [f"{name}: {change}" for change in _argument_breaks(was, now or [])]
            elif key in ("bases", "choices") and was:
                found += [f"{name}: {key} lost {x}" for x in was if now and x not in now]
            elif now != was:
                found.append(f"{name}: {key} was {was}, and is {now}")
    for name, new in current.items():
        if name not in released and new.get("required") and name.rpartition(" ")[0] in released:
            found.append(f"{name} is new and required")
    return found


def _argument_breaks(released, current):
    old, new = ({a["name"]: a for a in arguments} for arguments in (released, current))
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        # A required argument may gain a default, so only the released keys are compared.
        for key in was:
            if new[name].get(key) != was[key]:
                yield f"the {key} of {name} was {was[key]}, and is {new[name].get(key)}"
    for name, now in new.items():
        if name not in old and "default" not in now and not now["kind"].startswith("VAR_"):
            yield f"{name} is new and required"
    kept = [name for name in old if name in new]
    positional = [name for name in kept if old[name]["kind"] in POSITIONAL]
    if [name for name in new if name in old] != kept or list(new)[: len(positional)] != positional:
        yield f"the order was {list(old)}, and is {list(new)}"


def _function(function, skip=0):
    arguments = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        # `**options` stands for a fixed set of names, which may be spelled out. Calls test those.
        if parameter.kind is parameter.VAR_KEYWORD and parameter.name in ("options", "changes"):
            continue
        argument = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            argument["default"] = repr(parameter.default)
        arguments.append(argument)
    return {"kind": "function", "arguments": arguments}


def _returned_by(function):
    """The class in a return annotation such as ``X``, ``X | None`` or ``Iterator[X]``."""
    function = getattr(function, "fget", None) or getattr(function, "func", function)
    function = inspect.unwrap(function)
    annotation = eval(function.__annotations__["return"], function.__globals__)
    return (typing.get_args(annotation) or [annotation])[0]


def _class_named(name):
    """The one class of this name in the package, for results that no annotation leads to."""
    root = Path(lensvllm.__file__).parent
    definition = re.compile(rf"^class {name}\b", re.MULTILINE)
    files = [file for file in root.rglob("*.py") if definition.search(file.read_text("utf-8"))]
    assert len(files) == 1, f"If the class {name} was renamed, give its new name in results()."
    module = ".".join(files[0].relative_to(root.parent).with_suffix("").parts)
    return getattr(importlib.import_module(module), name)


def _parser():
    """The parser that the command builds, caught as it is about to parse."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, contextlib.suppress(SystemExit):
        lensvllm.cli.main([])
    return parse_args.call_args.args[0]
