"""The public surface. After a deliberate change: python -m tests.test_public"""

import importlib
import inspect
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from msgspec import Struct, structs

from asyncrl import Policy
from asyncrl.models.tool_calls import ToolCall
from asyncrl.pipelines import Flags, cli
from asyncrl.pipelines.cli.plan import PlanFlags
from asyncrl.pipelines.cli.probe import ProbeFlags
from asyncrl.pipelines.cli.serve import ServeFlags
from asyncrl.pipelines.cli.sft import SftFlags
from asyncrl.pipelines.flag_parser import Parser
from asyncrl.testing.runner import History

ROOT = Path(__file__).parents[1]
RECORDED = ROOT / "tests/public.txt"
MODULES = """asyncrl asyncrl.actors asyncrl.pipelines asyncrl.envs asyncrl.envs.arithmetic asyncrl.envs.gsm8k
asyncrl.envs.maths asyncrl.envs.reasoning_gym asyncrl.envs.sandbox asyncrl.losses asyncrl.advantages
asyncrl.report asyncrl.testing""".split()
RETURNED = (History, ToolCall)  # users read these, and never import them
COMMANDS = {
    "train": Flags,
    "sft": SftFlags,
    "probe": ProbeFlags,
    "plan": PlanFlags,
    "eval": Flags,
    "serve": ServeFlags,
    "report": None,
    "audit": None,
    "show": None,
}
HEAVY = {"torch", "ray", "transformers", "rich", "wandb", "tinker"}


def show(value):
    """A default, without addresses or private names."""
    if isinstance(value, Struct):
        usual = inspect.signature(type(value)).parameters
        given = (f"{name}={show(v)}" for name, v in structs.asdict(value).items() if v != usual[name].default)
        return f"{type(value).__name__}({', '.join(given)})"
    if isinstance(value, partial):
        return f"{show(value.func)}{value.keywords}"
    if type(value).__module__.startswith("hypothesis"):
        return "<a strategy>"
    return value.__name__.lstrip("_") if inspect.isfunction(value) else repr(value)


def parameters(function):
    """One a line, so that a change shows as one."""
    made = {}
    if isinstance(function, type) and issubclass(function, Struct):
        defaults = zip(function.__struct_fields__[::-1], function.__struct_defaults__[::-1], strict=False)
        made = {name: default.factory() for name, default in defaults if hasattr(default, "factory")}
    found = list(inspect.signature(function).parameters.values())
    if function is Flags:  # generated, and keyword-only, so their order is no part of the surface
        recorded = RECORDED.read_text().partition("class Flags\n")[2].partition("\ndef ")[0].splitlines()
        places = {line.split()[0]: place for place, line in enumerate(recorded)}
        found.sort(key=lambda each: places.get(each.name, len(places)))
    for each in found:
        if each.name != "self":
            default = "" if each.default is each.empty else f" = {show(made.get(each.name, each.default))}"
            kind = "" if each.kind is each.POSITIONAL_OR_KEYWORD else f"  ({each.kind.description})"
            yield f"    {each.name}{default}{kind}"


def outline(name, value):
    if inspect.isfunction(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}def {name}"
        yield from parameters(value)
    elif not isinstance(value, type):
        yield f"type {name}"
    elif issubclass(value, BaseException):
        yield f"exception {name}({value.__base__.__name__})"
    else:
        yield f"class {name}"
        if value is not Policy and not getattr(value, "_is_protocol", False):
            yield from parameters(value)
        for member, found in inspect.getmembers(value):
            if member.startswith("_") and member != "__call__":
                continue
            if isinstance(found, property):
                yield f"property {name}.{member}"
            elif inspect.isfunction(found):
                yield from outline(f"{name}.{member}", found)


def parser_of(command):
    class Built(Exception):
        pass

    def stop(parser, _argv):
        raise Built(parser)

    with mock.patch.object(Parser, "parse_args", stop), mock.patch.object(sys, "excepthook"):
        try:
            cli.main([command])
        except Built as built:
            return built.args[0]


def flags(command, kind):
    defaults = {field.name: field.default for field in structs.fields(kind)} if kind else {}
    for action in sorted(parser_of(command)._actions, key=lambda action: action.dest):
        words = [*action.option_strings, "|".join(action.choices or ()) or action.metavar]
        if action.nargs == "+" or "Append" in type(action).__name__:
            words.append("...")
        if action.dest in defaults:
            words.append(f"= {defaults[action.dest]!r}")
        yield "    " + " ".join(filter(None, words))


def surface():
    first_names = {}
    for module in map(importlib.import_module, MODULES):
        yield f"# {module.__name__}"
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            first = first_names.setdefault(id(value), full)
            yield from outline(name, value) if first == full else [f"{name} is {first}"]
        yield ""
    yield "# returned, and not exported"
    for kind in RETURNED:
        yield from outline(kind.__name__, kind)
    yield "\n# commands"
    for command, kind in COMMANDS.items():
        yield f"asyncrl {command}"
        yield from flags(command, kind)


def test_the_public_surface_is_as_recorded():
    assert "\n".join(surface()).splitlines() == RECORDED.read_text().splitlines()


def test_no_private_name_is_recorded():
    assert [line for line in RECORDED.read_text().splitlines() if line.lstrip().startswith("_")] == []


def test_the_docs_and_examples_import_only_what_is_public():
    imports = [
        line.split(maxsplit=3)[1::2]
        for pattern in ("README.md", "docs/*.md", "examples/*.py")
        for path in ROOT.glob(pattern)
        for line in path.read_text().splitlines()
        if line.startswith("from asyncrl")
    ]
    assert imports
    for module, names in imports:
        assert module in MODULES
        for name in names.split(", "):
            assert name in importlib.import_module(module).__all__ or f"{module}.{name}" in MODULES


def test_help_lists_every_command_and_imports_nothing_heavy():
    code = f"""
import contextlib, runpy, sys
from asyncrl.pipelines.cli import main

main(["--help"])
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
sys.argv[1:] = ["--help"]
with contextlib.suppress(SystemExit):
    runpy.run_path("examples/gsm8k_fully_async.py", run_name="__main__")
print(*sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    overview, *pages = done.stdout.split("usage: ")[1:]
    assert [line.split()[0] for line in overview.splitlines() if line.startswith("  ")] == list(COMMANDS)
    assert len(pages) == len(COMMANDS) + 1
    assert "\nstaleness:\n  --max-staleness" in pages[-1]
    assert HEAVY & set(done.stdout.splitlines()[-1].split()) == set()


if __name__ == "__main__":
    RECORDED.write_text("\n".join(surface()) + "\n")
