"""The files that a tool of their own can check without running them."""

from pathlib import Path

import pytest
import yaml

from tests.deploy.helpers import DEPLOY, ROOT, documents, needs, run

CASES = Path(__file__).with_name("alerts.test.yml")


def test_every_alert_has_a_case_that_fires_it():
    rules = [rule for group in documents("prometheus/alerts.yml")[0]["groups"] for rule in group["rules"]]
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == {rule["alert"] for rule in rules}


@pytest.mark.system
@needs("promtool")
def test_the_alerts_fire_when_they_should_and_only_then():
    run("promtool", "check", "config", "--syntax-only", DEPLOY / "prometheus" / "prometheus.yml")
    run("promtool", "check", "rules", "--lint-fatal", DEPLOY / "prometheus" / "alerts.yml")
    run("promtool", "test", "rules", CASES)


@pytest.mark.system
@needs("shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    run("shellcheck", ROOT / ".ci" / "run", DEPLOY / "slurm" / "train.sbatch")


@pytest.mark.system
@needs("actionlint")
def test_the_workflow_passes_actionlint():
    run("actionlint", ROOT / ".github" / "workflows" / "test.yml")
