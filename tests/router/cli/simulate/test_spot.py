import json

import pytest
from click.testing import CliRunner

from crossdock_router.cli.main import crossdock


@pytest.fixture
def simulate(tmp_path):
    def pool(name, billing, usd):
        return {
            "accelerator": "tpu",
            "engine": "vllm",
            "endpoints": f"k8s+http://{name}",
            "scale": {"deployment": name, "max": 2},
            "max_concurrency": 4,
            "start_time": "20s",
            "billing": billing,
            "usd_per_endpoint_hour": usd,
            "profile": {"prefill_tokens_per_second": 1e5, "step_ms": 50},
        }

    pools = {"paid": pool("paid", "on_demand", 3), "spot": pool("spot", "spot", 1)}
    lanes = {"interactive": {"pools": ["paid"]}, "batch": {"pools": ["spot", "paid"]}}
    policy, jobs, zone = (tmp_path / name for name in ("policy.yaml", "jobs.jsonl", "zone.json"))
    policy.write_text(json.dumps({"version": 1, "pools": pools, "lanes": lanes}))
    jobs.write_text('{"timestamp": 0, "input_length": 100, "output_length": 100}\n' * 200)

    def run(counts, *more):
        zone.write_text(json.dumps({"metadata": {"gap_seconds": 3600}, "data": counts}))
        given = ["--policy", policy, "--batch", jobs, "--deadline", "20m", *more]
        given = ["simulate", "--spot-trace", f"spot={zone}", *map(str, given)]
        return CliRunner().invoke(crossdock, given, catch_exceptions=False)

    return run


@pytest.mark.parametrize(("counts", "pool"), [([1], "spot"), ([0], "paid")])
def test_a_job_runs_on_spot_if_the_trace_has_any_and_else_on_demand(simulate, counts, pool):
    result = json.loads(simulate(counts, "--json", "--no-baselines").stdout)["results"]["crossdock"]
    assert result["deadlines_met"] == 1
    assert {each["name"]: each["lines"] for each in result["pools"]}[pool] > 150


@pytest.mark.full
def test_baselines_and_the_plot_follow_the_scale_too(simulate, tmp_path):
    result = simulate([1], "--endpoints", "spot=1", "--plot", tmp_path / "replay.png")
    assert "Pool spot: scales from 0 to 1 endpoints" in result.stdout


def test_options_that_do_not_fit_the_policy_are_refused(simulate):
    assert "crossdock advise" in simulate([1], "--size").stderr
    assert "'paid' is no spot pool" in simulate([1], "--spot-trace", "paid=x").stderr
    assert "cannot read" in simulate([1], "--spot-trace", "spot=nowhere.json").stderr
    assert "counts of 0 or more" in simulate([-1]).stderr
