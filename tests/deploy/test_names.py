"""Every command, flag, variable, setting and metric that the deployment files name exists."""

import re
import urllib.request

import click
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensorbroker as tb
from tensorbroker.cli import main
from tensorbroker.config import options, sources
from tests.deploy.helpers import DEPLOY, ROOT, command_line, documents, read

TEXTS = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "Makefile", ROOT / "docs" / "deployment.md", *sorted(DEPLOY.rglob("*"))]
    if path.is_file() and "secrets" not in path.relative_to(ROOT).parts
}
CLIENT_VARIABLES = {"TENSORBROKER_ADDRESS", "TENSORBROKER_KEY", "TENSORBROKER_NAMESPACE"}


def commands_in(text):
    """The arguments of each `tensorbroker` that a shell would run, or that prose quotes."""
    calls = re.findall(
        r"(?:^[ \t]*|exec |\|\| |trap '|bin/|\(BIN\)/|`)tensorbroker ([a-z][^\n`|&#;]*)",
        text.replace("\\\n", " "),
        re.M,
    )
    return [call.split() for call in calls]


def commands_of_containers():
    yield from (command_line(stage) for stage in ("broker", "worker"))
    for service in documents("compose.yaml")[0]["services"].values():
        if "build" in service:
            yield command_line(service["build"]["target"], service.get("entrypoint"), service.get("command"))
    for name in documents("kubernetes/kustomization.yaml")[0]["resources"]:
        for manifest in documents(f"kubernetes/{name}"):
            pod = manifest.get("spec", {}).get("template", {}).get("spec", {})
            for container in pod.get("initContainers", []) + pod.get("containers", []):
                stage = "worker" if container["image"].endswith("worker") else "broker"
                yield command_line(stage, container.get("command"), container.get("args"))


def unknown_words(arguments):
    command, context, words = main, click.Context(main), [re.sub(r".*\$.?AGENT.*", "apex", word) for word in arguments]
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        name = words.pop(0)
        if (command := command.get_command(context, name)) is None:
            return [name]
    flags = {flag for parameter in command.get_params(context) for flag in parameter.opts}
    return [flag for word in words if (flag := word.partition("=")[0]).startswith("-") and flag not in flags]


def unknown_variables(text):
    known = CLIENT_VARIABLES | {f"TENSORBROKER_{name.upper()}" for name in options.SETTABLE}
    return set(re.findall(r"TENSORBROKER_\w+", text)) - known


def unknown_series(rule, samples):
    """The metrics, label values and labels of an alert that no sample has."""
    unknown, labels = [], {"instance"}
    for metric, selector in re.findall(r"(tensorbroker_\w+)(?:\{(.*?)\})?", rule["expr"], re.DOTALL):
        series = [sample.labels for sample in samples if sample.name == metric]
        unknown += [] if series else [metric]
        labels.update(*series)
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', selector):
            unknown += [value for value in values.split("|") if all(each.get(label) != value for each in series)]
    return unknown + sorted(set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) - labels)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with (
        tb.serve(data_dir=tmp_path_factory.mktemp("data"), quotas={"*": "1GB"}) as broker,
        tb.connect(broker.address) as client,
    ):
        client.queue("q", capacity=1).put(1)
        with urllib.request.urlopen(f"{broker.http}/metrics") as response:
            text = response.read().decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_the_commands_and_their_flags_exist():
    commands = [command for text in TEXTS.values() for command in commands_in(text)]
    commands += [arguments for program, *arguments in commands_of_containers() if program == "tensorbroker"]
    assert {"serve", "stop", "keygen", "stats", "train", "learner", "actor"} <= {command[0] for command in commands}
    assert [(command, unknown_words(command)) for command in commands if unknown_words(command)] == []


def test_the_variables_exist():
    assert {name: unknown_variables(text) for name, text in TEXTS.items() if unknown_variables(text)} == {}


def test_nothing_is_deployed_without_keys():
    assert [name for name, text in TEXTS.items() if name.startswith("deploy/") and "insecure" in text.lower()] == []


def test_the_unit_s_configuration_is_valid(tmp_path):
    (tmp_path / "tensorbroker.toml").write_text(read("systemd/tensorbroker.toml"))
    (tmp_path / "http-token").write_text("a-token-for-the-test\n")
    config = sources.gather({"config": tmp_path / "tensorbroker.toml"}, {}).config
    assert (config.keys, config.http_token) == (tmp_path / "keys", "a-token-for-the-test")


def test_the_alerts_name_series_that_a_broker_has(samples):
    rules = [rule for group in documents("prometheus/alerts.yml")[0]["groups"] for rule in group["rules"]]
    assert [name for rule in rules for name in unknown_series(rule, samples)] == []


def test_a_wrong_name_would_be_found(samples):
    script = 'exec tensorbroker serve --bind=x \\\n  --max-memry 1 || tensorbroker actor apx\n  tensorbroker srve "$@"'
    assert list(map(unknown_words, commands_in(script))) == [["--max-memry"], ["apx"], ["srve"]]
    assert unknown_variables("$TENSORBROKER_KEYS $TENSORBROKER_KYES") == {"TENSORBROKER_KYES"}
    rule = {
        "expr": 'tensorbroker_helthy or tensorbroker_diagnosis{code=~"queue_full|ful"}',
        "annotations": {"summary": "{{ $labels.code }} {{ $labels.cod }}"},
    }
    assert unknown_series(rule, samples) == ["tensorbroker_helthy", "ful", "cod"]
