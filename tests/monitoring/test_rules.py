"""The alert rules and the Grafana dashboard, against Prometheus's own tools."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from support.debian import debian_tool
from support.stack import Process, chat, job_file, policy, pool
from support.waiting import free_port, until

FOLDER = Path(__file__).parents[2] / "deploy" / "monitoring"
ALERTS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "grafana.json").read_text())["panels"]
QUERIES = [t["expr"].replace("$__rate_interval", "1m") for p in PANELS for t in p["targets"]]

BUCKET = 'crossdock_first_token_seconds_bucket{{lane="interactive",le="{}"}}'.format
HEALTHY = {
    'crossdock_calls_total{outcome="ok"}': "0+100x70",
    'crossdock_calls_total{outcome="invalid_request"}': "0+100x70",
    BUCKET("0.5"): "0+100x70",
    BUCKET("1"): "0+100x70",
    BUCKET("+Inf"): "0+100x70",
    "crossdock_first_token_goal_seconds": "0.5+0x70",
    'crossdock_endpoints{pool="gpu"}': "2+0x70",
    'crossdock_endpoints_healthy{pool="gpu"}': "1+0x70",
    'crossdock_pool_drained{pool="gpu"}': "0+0x70",
    'crossdock_endpoints{pool="scaled-to-zero"}': "0+0x70",
    'crossdock_endpoints_healthy{pool="scaled-to-zero"}': "0+0x70",
    'crossdock_pool_drained{pool="scaled-to-zero"}': "0+0x70",
    "crossdock_redis_up": "1+0x70",
    "crossdock_jobs_late": "0+0x70",
    "crossdock_jobs_waiting": "0+0x70",
    'crossdock_policy_version{instance="a"}': "4+0x70",
}
FAULTS = {
    "CrossdockCallsFailing": {'crossdock_calls_total{outcome="engine_failed"}': "0+10x70"},
    "CrossdockFirstTokenSlow": {BUCKET("0.5"): "0+80x70"},
    "CrossdockPoolDown": {'crossdock_endpoints_healthy{pool="gpu"}': "0+0x70"},
    "CrossdockRedisDown": {"crossdock_redis_up": "0+0x70"},
    "CrossdockJobsLate": {"crossdock_jobs_late": "1+0x70"},
    "CrossdockJobsWaiting": {"crossdock_jobs_waiting": "1+0x70"},
    "CrossdockPolicyDiffers": {'crossdock_policy_version{instance="b"}': "3+0x70"},
}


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
    front = await stack.router(policy(priced, interactive={"ttft_p95": "1s"}))
    await front.client.submit_job(job_file(["hold"]))
    await until(lambda: engine.running)
    await front.post(chat("a b", stream=True))  # preempts the line
    await front.post(chat("reject"))
    return front


async def test_the_router_exports_every_metric_that_they_use(busy):
    exported = (await busy.request("GET", "/metrics")).content_bytes.decode()
    used = re.findall(r"crossdock_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in ALERTS)]))
    assert set(used) <= set(re.findall(r"^crossdock_\w+", exported, re.MULTILINE))


@pytest.mark.full
async def test_every_panel_has_data_in_a_real_prometheus(stack, busy, tmp_path):
    target = {"targets": [busy.url.removeprefix("http://")]}
    scrape = {"job_name": "crossdock", "scrape_interval": "1s", "static_configs": [target]}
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
