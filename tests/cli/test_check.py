"""`tensorbroker serve --check`, and how quotas are given."""

import re
import socket

import pytest
from click.testing import CliRunner

from tensorbroker.cli import main
from tensorbroker.server.auth import Keyring


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*flags, **variables):
    return CliRunner().invoke(main, ["serve", "--check", *flags], env=variables)


def rows(result):
    assert result.exit_code == 0, result.output
    return {name: tuple(rest) for name, *rest in (re.split(r"  +", line) for line in result.stdout.splitlines())}


def test_each_setting_has_its_source(tmp_path):
    (file := tmp_path / "b.toml").write_text(
        'max_memory = "8GB"\nlease = 5\n[limits]\nclients = 9\n[quotas]\n"a*" = "1GB"\n"b*" = "1GB"\n"c*" = 7\n'
        "[queue.rollouts]\ncapacity = 64\n"
    )
    flags = "--config", "b.toml", "--quota", "a*=2GB", "--quota", "lr=3e-4*=1MiB", "--limit", "leaves=10"
    assert (
        rows(check(*flags, TENSORBROKER_LEASE="1min", TENSORBROKER_QUOTAS="a*=3GB, b*=3GB")).items()
        >= {
            "max_memory": ("8,000,000,000 bytes", f"file {file}"),
            "lease": ("60 s", "environment $TENSORBROKER_LEASE"),
            "limits.clients": ("9", f"file {file}"),
            "limits.leaves": ("10", "flag"),
            "limits.tree_depth": ("64", "default"),
            "quotas.'a*'": ("2,000,000,000 bytes", "flag"),
            "quotas.'b*'": ("3,000,000,000 bytes", "environment $TENSORBROKER_QUOTAS"),
            "quotas.'c*'": ("7 bytes", f"file {file}"),
            "quotas.'lr=3e-4*'": ("1,048,576 bytes", "flag"),
            "queue.rollouts": ("namespace=default, capacity=64", f"file {file}"),
            "data_dir": ("none", "default"),
        }.items()
    )


def test_a_token_is_hidden_wherever_it_comes_from(tmp_path):
    (tmp_path / "token").write_text("s3cret")
    from_variable = check(TENSORBROKER_HTTP_TOKEN="s3cret")
    from_file = check("--http-token-file", "token", TENSORBROKER_HTTP_TOKEN="s3cret")
    assert rows(from_variable)["http_token"] == ("(hidden)", "environment $TENSORBROKER_HTTP_TOKEN")
    assert rows(from_file)["http_token"] == ("(hidden)", f"file {tmp_path / 'token'}")
    assert "s3cret" not in from_variable.output + from_file.output


def test_it_binds_and_creates_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        found = rows(check("--bind", address, "--data-dir", "a/data", "--daemon", XDG_STATE_HOME=str(tmp_path)))
    assert found["pid_file"][0].startswith(str(tmp_path)) and not list(tmp_path.iterdir())


def test_it_warns_of_what_is_probably_not_meant():
    result = check("--max-memory", "1GB", "--quota", "*=2GB", TENSORBROKER_QUOTA="*=1GB")
    assert result.exit_code == 0
    assert "did you mean TENSORBROKER_QUOTAS?" in result.stderr and "is more than max_memory" in result.stderr


def test_it_lists_all_that_would_stop_a_start(tmp_path):
    (tmp_path / "data").mkdir(), (tmp_path / "file").touch()
    (tmp_path / "data/FORMAT").write_text("tensorbroker 99\n")
    result = check("--keys", "keys", "--data-dir", "data", "--http", "127.0.0.1:5555", TENSORBROKER_LOG_FILE="file/log")
    assert result.exit_code == 1
    for words in "both listen on port 5555", "holds no broker.key", "99", "not a folder (log_file is set by $TENSOR":
        assert words in result.stderr


@pytest.mark.parametrize(
    ("flags", "text", "words"),
    [
        (["--quota", "50GB"], "", "need a pattern and a size"),
        (["--quota", "=50GB"], "", "need a pattern and a size"),
        (["--quota", "a=0"], "", "the quota 'a' must be a positive amount"),
        ([], '[quotas]\n"exp-*" = "lots"', "not 'lots' ('exp-*' is set by "),
        ([], '[quotas]\nexp.one = "1GB"', "put a pattern in quotes"),
        ([], '[quotas]\nexp-* = "1GB"', "a pattern needs quotes"),
        ([], '[quotas]\n*-debug = "1GB"', "a pattern needs quotes"),
        ([], '[quotas]\n"exp-*" = "1GB"\nmax_memory = "8GB"', "max_memory is the broker's option, and belongs above"),
        (["--quota", "a=1GB", "--upstream", "127.0.0.1:1"], "", "give the quotas to its broker"),
    ],
)
def test_a_bad_quota_is_a_one_line_error(tmp_path, flags, text, words):
    (tmp_path / "b.toml").write_text(text)
    result = check("--config", "b.toml", *flags)
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert words in result.output


def test_several_quotas_in_one_are_not_taken_for_a_pattern():
    for result in check("--quota", "a=1GB,b=2GB"), check(TENSORBROKER_QUOTAS="a=1 GiB b=2GB"):
        assert (result.exit_code, "is several quotas in one; repeat --quota" in result.output) == (1, True)
    assert "quotas.'model=7B,steps=10M,*'" in rows(check("--quota", "model=7B,steps=10M,*=2GB"))


def test_it_names_an_entry_of_the_allow_list_that_admits_nobody(tmp_path):
    (keyring := Keyring(tmp_path / "keys")).create()
    keyring.add("alice", ["alice-*"])
    assert check("--keys", "keys").exit_code == 0
    entry = tmp_path / "keys/allowed/alice.pub"
    entry.write_text(entry.read_text().replace("read_only", "readonly"))
    result = check("--keys", "keys")
    assert (result.exit_code, "alice.pub has a wrong scope" in result.stderr) == (1, True)
