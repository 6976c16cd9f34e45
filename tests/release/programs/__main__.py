"""The process behind an `Interpreter` answers each line of JSON on standard input with one on its output."""

import importlib
import inspect
import json
import sys
import traceback
import uuid

import tensorbroker as tb

clients, generators = {}, {}


def call(program, *arguments):
    module, function = program.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)


def connect(address, options):
    number = uuid.uuid4().int
    clients[number] = tb.connect(address, **options)
    return number


def run(number, program, *arguments):
    result = call(program, clients[number], *arguments)
    if inspect.isgenerator(result):
        generators[number] = result
        return resume(number)
    return result


def resume(number):
    return next(generators[number], None)


def close(number):
    if number in generators:
        generators.pop(number).close()
    clients.pop(number).close()


def main():
    actions = {action.__name__: action for action in (call, connect, run, resume, close)}
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        action, *arguments = json.loads(line)
        try:
            reply = {"result": actions[action](*arguments)}
        except Exception:
            reply = {"failure": traceback.format_exc()}
        print(json.dumps({"package": tb.__file__, **reply}), file=replies, flush=True)


main()
