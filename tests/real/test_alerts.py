"""The exported rules and our metrics, as Prometheus itself reads them."""

import re
import subprocess
from pathlib import Path

import yaml

CASES = Path(__file__).parent.parent / "fixtures/alerts/cases.yml"


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False, **options)
    return result.returncode, result.stdout + result.stderr


def test_each_alert_fires_when_it_should_and_only_then(machine):
    rules = machine.write("alerts.yml", machine.launch("export", "alerts").stdout)
    code, said = promtool("test", "rules", machine.write("cases.yml", CASES.read_text()))
    assert code == 0, said
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    alerts = {rule["alert"] for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]}
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == alerts


def test_prometheus_takes_our_metrics_and_targets(machine):
    machine.config()
    machine.launch("a")
    code, said = promtool("check", "metrics", input=machine.launch("status", "--prometheus").stdout)
    assert code == 0, said
    targets = machine.write("targets.json", machine.launch("export", "targets").stdout)
    scrape = {"scrape_configs": [{"job_name": "engines", "file_sd_configs": [{"files": [str(targets)]}]}]}
    code, said = promtool("check", "config", machine.write("prometheus.yml", yaml.dump(scrape)))
    assert (code, re.findall("WARNING|FAILED", said)) == (0, [])
