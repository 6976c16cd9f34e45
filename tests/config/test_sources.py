"""Flags, variables and the TOML file. Only the last tests start a broker."""

import inspect
import re
import tomllib
from pathlib import Path

import pytest

import tensorbroker as tb
from tensorbroker.cli.serve import serve
from tensorbroker.config.options import SETTABLE, Declared, configure
from tensorbroker.config.sources import gather, pid_file_of

DOCS = Path(__file__).parents[2] / "docs"

FILE = """
max_memory = "1GB"
lease = "1m"
data_dir = "données"

[limits]
leaves = 7
clients = "2k"

[replay.experience]
capacity = 2_000_000
min_size = "50k"
alpha = 0.6
frames = { obs = 2 }

[[queue.rollouts]]
max_bytes = "1.5 MiB"

[[queue.rollouts]]
namespace = "other"
capacity = 4
"""


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8", name="broker.toml"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_a_file_sets_options_and_declares_tables_and_queues(write, tmp_path):
    config = gather({"config": write(FILE)}, {}).config
    assert (config.max_memory, config.lease, config.data_dir) == (10**9, 60, tmp_path / "données")
    assert config.declared == (
        Declared(
            "default",
            "replay",
            "experience",
            {"capacity": 2_000_000, "min_size": 50_000, "alpha": 0.6, "frames": {"obs": 2}},
        ),
        Declared("default", "queue", "rollouts", {"max_bytes": 3 << 19}),
        Declared("other", "queue", "rollouts", {"capacity": 4}),
    )


def test_flags_win_over_variables_and_those_over_the_file(write):
    environ = {
        "TENSORBROKER_CONFIG": str(write(FILE)),
        "TENSORBROKER_MAX_MEMORY": "2GB",
        "TENSORBROKER_LEASE": "2m",
        "TENSORBROKER_LIMITS": "leaves=8, value_bytes=8 gib",
    }
    config = gather({"max_memory": "3GB", "lease": None, "limits": {"resources": "9"}}, environ).config
    assert (config.max_memory, config.lease, config.data_dir.name) == (3 * 10**9, 120, "données")
    limits = config.limits
    assert (limits.clients, limits.leaves, limits.value_bytes, limits.resources) == (2000, 8, 8 << 30, 9)
    assert gather({"config": write("", name="empty.toml")}, environ).config.declared == ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(write, encoding):
    clean = gather({"config": write(FILE)}, {})
    assert gather({"config": write(FILE.lstrip().replace("\n", "\r\n"), encoding)}, {}) == clean
    assert gather({"config": write(FILE.replace("\n", "\r"), encoding)}, {}) == clean
    assert configure(http_token_file=write("s3cret\r\n", encoding)).http_token == "s3cret"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('max_memroy = "1GB"', "no key 'max_memroy'; did you mean max_memory?"),
        ('data-dir = "d"', "did you mean data_dir?"),
        ("[queues.q]\ncapacity = 1", "did you mean queue?"),
        ("[tables.t]\ncapacity = 1", "a table is [replay.NAME]"),
        ("salvage = true", "no key 'salvage'"),
        ("[limits]\nclient = 5", "did you mean clients?"),
        ("limits = 5", "limits must map"),
        ("[replay.t]\ncapasity = 5", "replay 't': there is no setting 'capasity'; did you mean capacity?"),
        ('[replay.t]\ncapacity = 5\nbind = "x:1"', "belongs above the first [section]"),
        ('[replay.t]\ncapacity = "8GB"', "capacity must be a positive amount such as 50_000"),
        ("[replay.t]\ncapacity = 5\nmin_size = 6", "min_size 6 is above capacity 5"),
        ("[replay.t]\ncapacity = 5\nlike = 1", "first insert"),
        ("[replay.t]\ncapacity = 5\nshard = [0, 2]", "there is no setting 'shard'"),
        ("[replay.t]\nalpha = 0.5", "needs capacity or max_bytes"),
        ("[replay]\ncapacity = 5", "such as [replay.experience]"),
        ("[[replay]]\ncapacity = 5", "such as [replay.experience]"),
        ("[[queue.q]]\ncapacity = 1\n[[queue.q]]\ncapacity = 2", "declared twice"),
        ('[queue.""]\ncapacity = 1', "its name must be"),
        ("max_memory = 8GB", "line 1, column 15); text needs quotes"),
        ('# pasted\nbind =\u00a0"x:1"', "line 2, column 7); there is a no-break space"),
        ("max_memory = \u201c8GB\u201d", "there is a left double quotation mark"),
        (r'data_dir = "C:\data"', "Windows path"),
        (r'data_dir = "C:\new\temp"', "Windows path"),
        ('data_dir = ""', "data_dir is empty"),
        ('insecure = "false"', "insecure must be true or false"),
        ('log_format = "xml"', "one of text, json"),
        ("bind = 5555", "bind: the address 5555 is not"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_the_file(write, text, words):
    with pytest.raises(tb.Invalid, match=re.escape(words)) as raised:
        gather({"config": write(text)}, {})
    assert "broker.toml" in str(raised.value)


@pytest.mark.parametrize("value", ["true", "-1", "[1]", "{a = 1}", "1979-05-27", "nan", r'"\u0000"'])
def test_no_value_of_a_wrong_type_gets_past_the_checks(write, value):
    for name in SETTABLE:
        if (name, value) not in (("insecure", "true"), ("quotas", "{a = 1}")):
            with pytest.raises(tb.Invalid, match=name):
                gather({"config": write(f"{name} = {value}")}, {})


def test_a_file_that_cannot_be_read_is_named(write, tmp_path):
    for path in tmp_path / "missing.toml", tmp_path, write("# é", "latin-1"):
        with pytest.raises(tb.Invalid, match=re.escape(str(path))):
            gather({"config": path}, {})


def test_an_error_names_the_variable_unless_a_flag_replaced_it():
    with pytest.raises(tb.Invalid, match=r"'lots' \(max_memory is set by \$TENSORBROKER_MAX_MEMORY\)$"):
        gather({}, {"TENSORBROKER_MAX_MEMORY": "lots", "TENSORBROKER_LEASE": "1s"})
    with pytest.raises(tb.Invalid, match=r"'more'$"):
        gather({"max_memory": "more"}, {"TENSORBROKER_MAX_MEMORY": "lots"})


def test_a_variable_turns_insecure_on_or_off(write):
    assert gather({"bind": "0.0.0.0:7"}, {"TENSORBROKER_INSECURE": "Yes"}).config.bind.host == "0.0.0.0"
    for word, error in ("0", "open to other hosts"), ("false", "open to other hosts"), ("nope", "true or false"):
        with pytest.raises(tb.Invalid, match=error):
            gather({"bind": "0.0.0.0:7", "config": write("insecure = true")}, {"TENSORBROKER_INSECURE": word})


def test_empty_variables_and_those_of_clients_and_kubernetes_change_nothing():
    ours = "DATA_DIR", "CONFIG", "HTTP_TOKEN"
    theirs = "ADDRESS", "NAMESPACE", "KEY", "SHM_DIR", "PORT", "SERVICE_HOST", "PORT_5555_TCP", "HTTP_PORT", "ALPHA"
    environ = {f"TENSORBROKER_{name}": "" if name in ours else "tcp://10.0.0.1:5555" for name in (*ours, *theirs)}
    assert gather({}, environ) == gather({}, {})


def test_a_misspelt_variable_is_a_warning():
    assert gather({}, {"TENSORBROKER_DATADIR": "d"}).warnings == [
        "$TENSORBROKER_DATADIR is ignored; did you mean TENSORBROKER_DATA_DIR?"
    ]


def test_the_highest_source_of_a_token_wins_whichever_form_it_has(write):
    token_file = write("from-a-file\n", name="token")
    flags, environ = {"config": write('http_token_file = "token"')}, {"TENSORBROKER_HTTP_TOKEN": "variable"}
    assert gather(flags, {}).config.http_token == "from-a-file"
    assert gather(flags, environ).config.http_token == "variable"
    assert gather({"http_token_file": token_file}, environ).config.http_token == "from-a-file"


def test_only_a_daemon_has_default_files_and_stop_finds_the_same(write, tmp_path):
    environ = {"XDG_STATE_HOME": str(tmp_path)}
    assert (gather({}, environ).config.pid_file, gather({}, environ).config.log_file) == (None, None)
    for flags, folder in ({}, tmp_path / "tensorbroker"), ({"config": write('pid_file = "a.pid"')}, tmp_path):
        config = gather(flags, environ, daemon=True).config
        assert (config.pid_file, config.pid_file.parent) == (pid_file_of(flags, environ), folder)
        assert config.log_file == config.pid_file.with_suffix(".log")
    with pytest.raises(tb.Invalid, match="both"):
        gather({"pid_file": "a.log"}, environ, daemon=True)


def test_every_option_has_a_flag_and_its_line_in_the_docs():
    flags = {option.name for option in serve.params}
    assert flags ^ set(SETTABLE) == {"config", "check", "daemon", "salvage", "http_token"}
    assert set(inspect.signature(tb.serve).parameters) - flags == {"http_token"}
    for option in serve.params:
        assert f"| `{option.opts[0]}" in (DOCS / "broker.md").read_text("utf-8")


def test_the_files_in_the_docs_are_accepted(write):
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / "broker.md").read_text("utf-8"), re.DOTALL)
    assert examples
    for text in examples:
        declared = gather({"config": write(text)}, {}).config.declared
        assert {one.kind for one in declared} == tomllib.loads(text).keys() & {"replay", "queue"}


def test_clients_attach_by_name_to_what_a_file_declares(write, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_MAX_MEMORY", "tb.serve does not read this")
    with tb.serve(config=write(FILE), lease="20s") as broker, tb.connect(broker.address, namespace="other") as client:
        queue = client.queue("rollouts")
        queue.put("first", timeout=0)
        assert queue.settings["capacity"] == 4
        stats = client.stats()
        assert stats["broker"]["max_memory"] == 10**9
        assert stats["namespaces"]["default"]["replay"]["experience"]["size"] == 0


@pytest.mark.system
def test_a_declared_queue_keeps_its_items_across_a_restart_and_refuses_other_settings(write):
    config = write('data_dir = "data"\n[queue.q]\ncapacity = 4')
    with tb.serve(config=config) as broker, tb.connect(broker.address) as client:
        client.queue("q").put("kept")
    with pytest.raises(tb.Invalid, match=r"data holds queue 'q' .* capacity=4, but the .* file declares capacity=5"):
        tb.serve(config=write('data_dir = "data"\n[queue.q]\ncapacity = 5', name="other.toml"))
    with tb.serve(config=config) as broker, tb.connect(broker.address) as client:
        assert client.queue("q").pop(timeout=0) == "kept"
