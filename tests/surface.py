"""The public interface as it is now, one promise a line. `python -m tests.surface` adds the new ones to public.txt.

Whatever is optional has a line of its own, so that a compatible change only ever adds lines.
"""

import ast
import dataclasses
import inspect
import re
import tempfile
from pathlib import Path

import click
import numpy as np

import tensorbroker as tb
from tensorbroker import cli
from tensorbroker._limits import Limits
from tensorbroker.config.options import SETTABLE
from tensorbroker.monitor import metrics, routes
from tensorbroker.monitor.diagnosis import CODES
from tensorbroker.monitor.diagnosis.context import Finding
from tensorbroker.monitor.query import Query
from tensorbroker.protocol import settings
from tensorbroker.protocol.operations import KINDS
from tests.helpers import until
from tests.monitor.helpers import fetch

PINNED = Path(__file__).with_name("public.txt")

_PREAMBLE = """\
# What users may rely on. Lines are added, by `python -m tests.surface`, and never changed or removed.
# tests/test_public.py compares this with the code. In stats keys, * is a name that a user chose.
"""
_PROTOCOLS = {"len", "bool", "iter", "next", "enter", "exit", "contains", "getitem", "setitem", "delitem"}
_NAMED_BY_USERS = {"namespaces", "fields", *KINDS}
_INTERNAL = {"like", "shard"}  # settings that only clients pass


def observe():
    """Each section's lines, from the code and from a broker with one of everything."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tb.serve(data_dir=folder) as broker,
        tb.serve(upstream=broker.address) as relay,
        tb.connect(broker.address) as client,
    ):
        made = [broker, client, tb.NStep(), *_use_everything(client)]
        with tb.connect(relay.address) as passing:
            len(passing.store("x"))
            relayed = set(_keys("relay: ", fetch(relay.http, "/stats").json))
        stats = until(lambda: (now := client.stats())["departed"] and now)
        sections = {
            "Python": _python(made),
            "Adapters": _adapters(),
            "Commands": _commands("tensorbroker", cli.main),
            "Environment variables": _variables(),
            "Configuration keys": _configuration(),
            "HTTP routes": _routes(broker.http),
            "Stats keys": [*_keys("", stats), *(f"diagnosis[].{key}" for key in Finding._fields), *relayed],
            "Diagnosis codes": CODES,
            "Metrics": _metrics(),
        }
        return {title: set(lines) for title, lines in sections.items()}


def read():
    parts = re.split(r"^## (.+)\n", PINNED.read_text("utf-8"), flags=re.MULTILINE)[1:]
    return {title: set(filter(None, body.splitlines())) for title, body in zip(parts[::2], parts[1::2], strict=True)}


def _use_everything(client):
    replay = client.replay("x", capacity=2, alpha=0.5, samples_per_insert=1)
    queue, store, weights = client.queue("x", capacity=1), client.store("x"), client.weights("x")
    replay.insert(np.zeros(2))
    steps = client.replay("y", capacity=2, length=1)
    (stream := steps.stream()).add(0)
    queue.put(0)
    store["k"] = weights.publish(0)
    subscriber = weights.subscribe()
    with replay.batches(1) as batches:
        return [
            replay,
            queue,
            store,
            weights,
            subscriber,
            subscriber.latest(),
            batches,
            next(batches),
            stream,
            next(steps.scan(1)),
        ]


def _python(made):
    instances = {type(each): each for each in made}
    for name in dir(tb):
        if name.startswith("__"):
            continue
        thing = getattr(tb, name)
        if not isinstance(thing, type):
            yield from _signature(f"tb.{name}", thing)
        elif issubclass(thing, Exception):
            yield from (f"tb.{name} extends {base.__name__}" for base in thing.__bases__)
        else:
            yield from _members(f"tb.{name}", instances[thing])
    yield from _signature("tb.NStep", tb.NStep)  # the one class that users construct
    for name, returned in zip(("stream()", "scan()[]"), made[-2:], strict=True):  # These classes have no public name.
        yield from _members(f"tb.Replay.{name}", returned)


def _adapters():
    """Read from their source, since their libraries may not be installed."""
    for module in "sb3", "torchrl":
        source = ast.parse(Path(tb.__file__).with_name(module).joinpath("__init__.py").read_text("utf-8"))
        (buffer,) = (node for node in source.body if getattr(node, "name", None) == "ReplayBuffer")
        for node in buffer.body:
            if isinstance(node, ast.FunctionDef) and (node.name == "__init__" or not node.name.startswith("_")):
                name = f"tensorbroker.{module}.ReplayBuffer.{node.name}"
                yield name if node.decorator_list else f"{name}({', '.join(each.arg for each in node.args.args[1:])})"
                for option, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
                    yield f"{name}(..., {option.arg}={ast.unparse(default)})"


def _members(prefix, instance):
    for name in dir(instance):
        if not name.startswith("_") and inspect.isfunction(getattr(type(instance), name, None)):
            yield from _signature(f"{prefix}.{name}", getattr(instance, name))
        elif not name.startswith("_") or (name.strip("_") in _PROTOCOLS and name.endswith("__")):
            yield f"{prefix}.{name}"


def _signature(name, function):
    def shown(parameter):
        bare = parameter.replace(annotation=parameter.empty)
        return f"{bare.name}=..." if type(bare.default) is object else str(bare)

    parameters = inspect.signature(function).parameters.values()
    options = [each for each in parameters if each.kind is each.KEYWORD_ONLY and each.default is not each.empty]
    yield f"{name}({', '.join(shown(each) for each in parameters if each not in options)})"
    yield from (f"{name}(..., {shown(each)})" for each in options)


def _commands(path, command):
    context, usage = click.Context(command), [path]
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            usage.append(parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]")
        elif parameter.required:
            usage.append(f"{parameter.opts[0]} VALUE")
        else:
            yield from (f"{path} [{form}]" for form in _forms(parameter))
    yield " ".join(usage)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _commands(f"{path} {name}", command.get_command(context, name))


def _forms(option):
    for flag in [*option.opts, *option.secondary_opts]:
        if option.is_flag:
            yield flag
            continue
        yield f"{flag} VALUE={option.default}" if isinstance(option.default, str | int | float) else f"{flag} VALUE"
        yield from (f"{flag} {choice}" for choice in getattr(option.type, "choices", ()))


def _variables():
    yield from (f"TENSORBROKER_{name.upper()}" for name in (*SETTABLE, "config"))
    for source in Path(tb.__file__).parent.rglob("*.py"):
        yield from re.findall(r'"(TENSORBROKER_\w+)"', source.read_text("utf-8"))


def _configuration():
    yield from SETTABLE
    yield from (f"limits.{field.name}" for field in dataclasses.fields(Limits))
    for kind in "replay", "queue":
        defaults = {name: settings.value_in(kind, {}, name) for name in settings._KNOWN[kind]} | {
            "namespace": "default"
        }
        yield from (f"{kind}.*.{name} = {value!r}" for name, value in defaults.items() if name not in _INTERNAL)


def _routes(url):
    for path in set(re.findall(r'"(/\w*)"', inspect.getsource(routes))):
        if (answer := fetch(url, path)).status == 200:
            yield f"GET {path} gives {answer.headers['Content-Type'].partition(';')[0]}"
    yield from (f"GET /stats?{name}=" for name in Query._fields)


def _keys(path, thing, *, named=False):
    if isinstance(thing, dict):
        for key, value in thing.items():
            if key != "diagnosis":  # what it holds depends on the moment
                inner = path + ("*" if named else key)
                yield from _keys(f"{inner}.", value, named=not named and key in _NAMED_BY_USERS)
    elif isinstance(thing, list) and thing:
        for item in thing:
            yield from _keys(f"{path[:-1]}[].", item)
    else:
        yield path[:-1]


def _metrics():
    scopes = {"broker": [], "namespace": ["namespace"], "resource": ["namespace", "kind", "name"]}
    for metric in metrics._METRICS:
        labels = [*scopes.get(metric.scope, ["namespace", "name"]), *re.findall(r"{(\w+)}", metric.path)]
        yield f"{metric.name}{{{', '.join(labels)}}}" if labels else metric.name


def _record():
    pinned, text = read(), _PREAMBLE
    for title, lines in observe().items():
        ordered = sorted(lines | pinned.get(title, set()), key=lambda line: line.replace("(...", "(~"))
        text += f"\n## {title}\n" + "".join(f"{line}\n" for line in ordered)
    PINNED.write_text(text, "utf-8")


if __name__ == "__main__":
    _record()
