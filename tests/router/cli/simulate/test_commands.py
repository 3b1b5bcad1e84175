import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from crossdock_policies.policy.schema import Profile
from crossdock_router.cli.main import crossdock

POLICY = Path(__file__).parents[4] / "examples/policy.yaml"


def simulate(*arguments):
    return CliRunner().invoke(crossdock, ["simulate", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def traces(tmp_path):
    chat, jobs = tmp_path / "chat.csv", tmp_path / "jobs.jsonl"
    rows = "".join(f"2025-01-01 00:00:{second:02},500,40\n" for second in range(30))
    chat.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    jobs.write_text('{"timestamp": 0, "input_length": 900, "output_length": 20}\n' * 50)
    return ["--policy", POLICY, "--interactive", chat, "--batch", jobs]


def test_prints_the_policy_beside_its_baselines_and_says_it_is_simulated(traces):
    result = simulate(*traces)
    assert result.exit_code == 0
    assert result.stdout.startswith("Simulated: 30 calls")
    for words in ("gpu-only", "static-split", "saturation-gate", "within 500ms", "on one v6e"):
        assert words in result.stdout


def test_json_has_the_figures_for_the_fleet_that_was_asked_for(traces):
    report = json.loads(
        simulate(*traces, "--json", "--no-baselines", "--endpoints", "gpu=3").stdout
    )
    (result,) = report["results"].values()
    assert (result["calls"], result["lines"], result["within_goal"]) == (30, 50, 1)
    assert result["usd"] == pytest.approx((3 * 6 + 2.7) * result["seconds"] / 3600)


def test_size_finds_that_one_backfilled_gpu_will_do(traces):
    fleets = json.loads(simulate(*traces, "--size", "--json").stdout)["fleets"]
    assert fleets["crossdock"]["endpoints"] == {"gpu": 1, "tpu": 0}
    words = simulate(*traces, "--size").stdout
    assert "1 gpu + 1 tpu" in words
    assert "The cheapest fleet is 1 gpu, at $4,380 a month." in words


def test_a_larger_model_is_slower_on_the_same_chips(traces):
    def first_token(model):
        flags = "--model", model, "--chips", "gpu=4,tpu=8", "--json", "--no-baselines"
        report = json.loads(simulate(*traces, *flags).stdout)
        return report["results"]["crossdock"]["first_token_p50"]

    assert first_token("llama-3.3-70b") > 3 * first_token("llama-3.1-8b")


def test_an_unknown_chip_is_a_warning_and_with_a_model_an_error(traces, tmp_path):
    traces[1] = tmp_path / "policy.yaml"
    traces[1].write_text(POLICY.read_text().replace("chip: h100", "chip: mi300x"))
    for flags, code in (["--no-baselines"], 0), (["--model", "qwen3-8b"], 1):
        result = simulate(*traces, *flags)
        assert (result.exit_code, "unknown chip 'mi300x'" in result.stderr) == (code, True)


def test_draws_the_replay(traces, tmp_path):
    simulate(*traces, "--plot", tmp_path / "replay.svg")
    assert "first token p95" in (tmp_path / "replay.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--endpoints", "gpus=2"], "did you mean 'gpu'"),
        (["--endpoints", "gpu=many"], "expected gpu=N"),
        (["--deadline", "5"], "needs a unit"),
        (["--load", "nan"], "--load"),
        (["--plot", "replay.txt"], "must end in"),
        (["--batch", POLICY], "policy.yaml:1: expected CSV"),
        (["--policy", __file__], "test_commands.py:"),
        (["--model", "llama-3.3-70b"], "give --chips gpu=4"),
        (["--chips", "4"], "need --model"),
        (["--tpu-price", "2"], "cannot go with --policy"),
    ],
)
def test_bad_input_gets_its_cause(traces, arguments, cause):
    result = simulate(*traces, *arguments)
    assert result.exit_code != 0
    assert cause in result.stderr


class PacedEngine(BaseHTTPRequestHandler):
    """Reads 4,000 words a second and then writes a token every 5 ms."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "m"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        words = len(body["messages"][0]["content"].split())
        self.send_response(200)
        self.end_headers()
        time.sleep(words / 4000)
        for _ in range(body["max_tokens"]):
            self.wfile.write(b'data: {"choices": [{"delta": {"content": "x"}}]}\n\n')
            time.sleep(0.005)
        self.wfile.write(b'data: {"choices": [], "usage": {"prompt_tokens": %d}}\n\n' % words)

    def log_message(self, *arguments):
        return None


def test_fit_prints_a_profile_that_a_policy_accepts():
    with ThreadingHTTPServer(("127.0.0.1", 0), PacedEngine) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            result = simulate(
                "--fit", f"http://127.0.0.1:{server.server_port}/v1", "--concurrency", 3
            )
        finally:
            server.shutdown()
    profile = Profile.model_validate(yaml.safe_load(result.stdout)["profile"])
    assert 400 < profile.prefill_tokens_per_second < 40_000  # wide, since the machine may be busy


def test_fit_names_an_endpoint_that_it_cannot_reach():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = simulate("--fit", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (result.exit_code, "cannot reach" in result.stderr) == (1, True)
