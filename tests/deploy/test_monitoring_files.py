"""The files of deploy/monitoring, checked by the programs that read them. test_prometheus.py runs them."""

import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from typer.main import get_command

from moeray.cluster.totals import Tally, Totals
from moeray.serving.cli import app
from moeray.serving.monitoring import figures

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/monitoring"
RULES = [rule for group in yaml.safe_load((FOLDER / "rules.yaml").read_text())["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"] for rule in RULES if "alert" in rule}
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
FAMILIES = [*figures.gauges("m", [], 0), *figures.totals("m", Totals().add(Tally(router="", counts={})))]


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; scripts/install-tools installs it")
    done = subprocess.run([program, *arguments], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_promtool_takes_the_configuration_and_passes_the_tests_of_the_rules():
    run("promtool", "check", "config", "prometheus.yaml", "prometheus.compose.yaml")
    run("promtool", "test", "rules", "rules.test.yaml")


def test_each_alert_is_tested_firing_and_silent():
    tests = yaml.safe_load((FOLDER / "rules.test.yaml").read_text())["tests"]
    cases = {(case["alertname"], "exp_alerts" in case) for test in tests for case in test.get("alert_rule_test", [])}
    assert cases == {(alert, fires) for alert in ALERTS for fires in (True, False)}


def test_rules_and_panels_use_only_metrics_that_the_server_has():
    endings = {"gauge": [""], "counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}
    exported = {family.name + ending for family in FAMILIES for ending in endings[family.type]}
    used = set(re.findall(r"\b(?:vllm|moeray):\w+", json.dumps([RULES, DASHBOARD])))
    assert len(used) > 20 and used - exported == set()


def test_the_manual_has_each_metric_and_rule():
    names = [family.name + "_total" * (family.type == "counter") for family in FAMILIES]
    names += [rule.get("alert") or rule["record"] for rule in RULES]
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_dashboard_is_what_grafanas_sdk_builds_and_reads_back_whole():
    def written(dashboard):
        return json.loads(JSONEncoder().encode(dashboard))

    assert written(runpy.run_path(str(FOLDER / "dashboard.py"))["build"]()) == DASHBOARD, "run dashboard.py again"
    register_default_plugins()
    assert written(Dashboard.from_json(DASHBOARD)) == DASHBOARD


def test_compose_takes_its_file_whose_services_fit_together():
    services = json.loads(run("docker-compose", "-f", "../compose.yaml", "config", "--format", "json"))["services"]
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() for mount in mounts)
    assert Path(services["moeray"]["build"]["context"], services["moeray"]["build"]["dockerfile"]).exists()

    command, *arguments = services["moeray"]["command"]
    flags = get_command(app).commands[command].make_context(command, arguments).params
    [job] = yaml.safe_load((FOLDER / "prometheus.compose.yaml").read_text())["scrape_configs"]
    assert (flags["host"], job["static_configs"]) == ("0.0.0.0", [{"targets": [f"moeray:{flags['port']}"]}])

    for file in FOLDER.glob("grafana/*/*.yaml"):
        assert set(re.findall(r"\$(\w+)", file.read_text())) <= set(services["grafana"]["environment"])
