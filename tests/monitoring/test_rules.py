"""The alert rules and the Grafana dashboard, against Prometheus's own tools."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from crossdock_router.admin.problems.watch import KINDS
from support.debian import debian_tool
from support.stack import Process, chat, job_file, keyed, policy, pool
from support.waiting import free_port, until

FOLDER = Path(__file__).parents[2] / "deploy" / "monitoring"
ALERTS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "grafana.json").read_text())["panels"]
QUERIES = [t["expr"].replace("$__rate_interval", "1m") for p in PANELS for t in p["targets"]]

HEALTHY = {f'crossdock_problems{{kind="{kind}"}}': "0+0x70" for kind in KINDS}
FAULTS = {
    f"Crossdock{kind.title().replace('_', '')}": {f'crossdock_problems{{kind="{kind}"}}': "1+0x70"}
    for kind in KINDS
}
FAULTS["CrossdockPolicyDiffers"] = FAULTS.pop("CrossdockPolicyBehind")
FAULTS["CrossdockPoolDown"]['crossdock_pool_down{pool="gpu"}'] = "1+0x70"


def test_every_kind_of_problem_has_an_alert():
    assert sorted(rule["alert"] for rule in ALERTS) == sorted(FAULTS)


def promtool(path, content, *words):
    path.write_text(yaml.safe_dump(content))
    command = [debian_tool("promtool", "prometheus"), *words, path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.full
def test_each_alert_fires_for_its_own_fault_and_no_other(tmp_path):
    def case(series, firing):
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "65m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
        }
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    cases = [case(HEALTHY | FAULTS[rule["alert"]], [rule["alert"]]) for rule in ALERTS]
    suite = {"rule_files": [str(FOLDER / "alerts.yaml")], "tests": [case(HEALTHY, []), *cases]}
    promtool(tmp_path / "suite.yaml", suite, "test", "rules")


@pytest.mark.full
def test_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(QUERIES)]
    content = {"groups": [{"name": "panels", "rules": rules}]}
    promtool(tmp_path / "panels.yaml", content, "check", "rules")


@pytest.fixture
async def busy(stack, engine):
    priced = pool(engine, usd_per_endpoint_hour=6, max_concurrency=1)
    gone = await stack.engine()
    await gone.stop()
    team = keyed("key", admin=True, usd_per_month=100)
    rules = policy(priced, interactive={"ttft_p95": "1s"}, tenants={"team": team})
    rules["pools"]["gone"] = pool(gone)
    front = await stack.router(rules)
    await front.client_for("key").submit_job(job_file(["hold"]))
    await until(lambda: engine.running)
    await front.post(chat("a b", stream=True), authorization="Bearer key")  # preempts the line
    await front.post(chat("reject"), authorization="Bearer key")
    await front.admin("ListProblems", key="key")
    return front


async def test_the_router_exports_every_metric_that_they_use(busy):
    reply = await busy.request("GET", "/metrics", headers={"authorization": "Bearer key"})
    exported = reply.content_bytes.decode()
    used = re.findall(r"crossdock_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in ALERTS)]))
    assert set(used) <= set(re.findall(r"^crossdock_\w+", exported, re.MULTILINE))


@pytest.mark.full
async def test_every_panel_has_data_in_a_real_prometheus(stack, busy, tmp_path):
    target = {"targets": [busy.url.removeprefix("http://")]}
    scrape = {"job_name": "crossdock", "scrape_interval": "1s", "static_configs": [target]}
    scrape["authorization"] = {"credentials": "key"}
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
    port = free_port()
    command = [debian_tool("prometheus", "prometheus"), f"--config.file={tmp_path}/prometheus.yaml"]
    command += [f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address=127.0.0.1:{port}"]
    prometheus = Process(command, tmp_path / "prometheus.log")
    prometheus.spawn()
    stack.cleanup.callback(prometheus.kill)
    await prometheus.listening(port)

    async def has_data(query):
        url = f"http://127.0.0.1:{port}/api/v1/query"
        async with stack.session.get(url, params={"query": query}) as answer:
            return answer.ok and (await answer.json())["data"]["result"]

    for query in QUERIES:
        await until(lambda query=query: has_data(query))
