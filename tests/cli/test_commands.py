"""What every command has: quick help with an example, completion, and plain errors."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tests.helpers import PATIENCE, posix_only, run_script


def commands(command=main, path=()):
    yield path
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), (*path, name))


def run(*words):
    return CliRunner().invoke(main, words, prog_name="tensorbroker", catch_exceptions=False)


def test_help_imports_nothing_heavy():
    script = """
        import sys
        from tensorbroker.cli import main
        for line in sys.argv[1:]:
            main([*line.split(), "--help"], standalone_mode=False)
        print(*{"numpy", "zmq", "torch", "rich", "ray", "gymnasium", "numba"} & sys.modules.keys(), file=sys.stderr)
    """
    assert run_script(script, *map(" ".join, commands())).stderr == "\n"


def test_the_public_names_are_listed_and_come_at_their_first_use():
    assert [name for name in dir(tb) if not name.startswith("_")] == sorted(tb.__all__)
    assert all(getattr(tb, name).__name__ == name for name in tb.__all__)
    with pytest.raises(AttributeError, match="conect"):
        _ = tb.conect


@pytest.mark.system
def test_an_exit_hook_from_before_the_first_use_still_finds_its_client_open(shared_broker, client, namespace):
    script = """
        import atexit, sys, tensorbroker as tb
        atexit.register(lambda: client.store().add("exits", 1))
        client = tb.connect(sys.argv[1], namespace=sys.argv[2])
    """
    assert run_script(script, shared_broker.address, namespace).stderr == ""
    assert client.store()["exits"] == 1


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_help_has_an_example_whose_flags_exist(path):
    examples = run(*path, "--help").output.partition("Example")[2]
    assert " ".join(("tensorbroker", *path)) in examples
    for example in re.findall(r"tensorbroker (\w[^&#\n]*)", examples):
        words, command = shlex.split(example), main
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("serv", 2),
        ("serve --demon", 2),
        ("serve --config missing.toml", 1),
        ("serve --config file", 1),
        ("serve --pid-file file/pid", 1),
        ("serve --log-file file/log", 1),
        ("serve --http-token-file missing", 1),
        ("serve --data-dir file", 2),
        ("serve --limit =", 1),
        ("serve --bind \x1b[2J", 1),
        ("serve --config \x1b[2J", 1),
        ("stop --pid-file file/pid", 1),
        ("stop --timeout soon", 2),
        ("stop --timeout nan", 2),
        ("stats --connect nonsense", 1),
        ("stats --connect VACANT --timeout 10ms", 1),
        ("stats --connect VACANT --key missing", 1),
        ("inspect .", 1),
        ("inspect missing", 2),
        ("inspect --connect VACANT --timeout 10ms", 1),
        ("keygen file/keys", 1),
        ("keygen keys --add ../x", 1),
        ("keygen keys --revoke x", 1),
        ("bench --connect nonsense", 1),
        ("bench --rate 0", 2),
    ],
    ids=ascii,
)
def test_a_mistake_gets_a_plain_error_and_its_exit_code(line, code, tmp_path, monkeypatch, vacant_address):
    monkeypatch.setattr("tensorbroker.cli.lifecycle.make_service", lambda _: pytest.fail("it was accepted"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("some words")
    result = run(*line.replace("VACANT", vacant_address).split())
    assert result.exit_code == code
    assert "Error: " in result.stderr and result.stderr.replace("\n", "").isprintable()


def test_ctrl_c_exits_as_a_shell_expects(monkeypatch):
    def interrupted(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr(main.commands["stop"], "callback", interrupted)
    assert run("stop").exit_code == 130


@posix_only
@pytest.mark.system
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("st", "stats stop"), ("serve --dae", "--daemon"), ("serve --log-format j", "json"), ("train ap", "apex")],
)
def test_bash_completes_commands_flags_and_choices(tmp_path, typed, offered):
    program = tmp_path / "tensorbroker"
    program.write_text(f"#!{sys.executable}\nfrom tensorbroker.cli import main\nmain()\n")
    program.chmod(0o700)
    script = f"""
        eval "$(_TENSORBROKER_COMPLETE=bash_source tensorbroker)"
        COMP_WORDS=(tensorbroker {typed}) COMP_CWORD={len(typed.split())}
        _tensorbroker_completion tensorbroker
        echo "${{COMPREPLY[@]}}"
    """
    environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, timeout=PATIENCE)
    if "not supported for Bash versions" in done.stderr:
        pytest.skip("needs bash 4.4")
    assert sorted(done.stdout.split()) == offered.split()
