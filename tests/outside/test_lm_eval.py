import json

import pytest
import yaml

from outside.records import calls_by_route
from support.real_engines import MODEL, start_engine, worker_command
from support.stack import policy, pool

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

TASKS = {
    "scored": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "{{answer.split('#### ')[-1]}}",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 64},
        "filter_list": [
            {
                "name": "last-number",
                "filter": [
                    {"function": "regex", "regex_pattern": r"\d+", "group_select": -1},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture
def lm_eval(run_tool, questions, tmp_path):
    """Runs both tasks on a back end. Gives the scores, and each task's answer to each row."""
    (tasks := tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        usual = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(questions)}},
            "test_split": "test",
            "doc_to_text": "Question: {{question}}\nAnswer:",
        }
        (tasks / f"{name}.yaml").write_text(yaml.safe_dump(usual | task))

    async def run(backend, arguments):
        output = tmp_path / backend
        await run_tool(
            "lm-eval",
            *("-m", "lm_eval", "run", "--model", backend, "--model_args", arguments),
            *("--tasks", ",".join(TASKS), "--include_path", tasks, "--device", "cpu"),
            *("--output_path", output, "--log_samples"),
            HF_DATASETS_CACHE=str(tmp_path / "datasets"),
        )
        answers = {}
        for name in TASKS:
            lines = next(output.rglob(f"samples_{name}_*")).read_text().split("\n")
            rows = sorted(map(json.loads, filter(None, lines)), key=lambda row: row["doc_id"])
            answers[name] = [row["resps"][0][0] for row in rows]
        return json.loads(next(output.rglob("results_*")).read_text())["results"], answers

    return run


async def test_scores_through_the_router_equal_those_of_the_hf_back_end(
    stack, worker, lm_eval, questions
):
    jax = await start_engine(stack, worker_command("jax", "--threads=1"))
    # Few slots, so that scoring calls also wait in the batch lane.
    pools = [pool(engine, engine="crossdock", max_concurrency=4) for engine in (worker, jax)]
    front = await stack.router(policy(*pools, batch={"backfill": ["gpu"]}))

    url = f"{front.url}/v1/completions"
    scores, answers = await lm_eval(
        "local-completions", f"model={MODEL},base_url={url},num_concurrent=8"
    )
    # On a CPU, torch's float32 log_softmax is itself about 2e-5 too high for each token.
    exact = f"pretrained={MODEL},dtype=float32,softmax_dtype=float64"
    own_scores, own_answers = await lm_eval("hf", exact)

    rows = len(questions.read_text().splitlines())
    pairs = list(zip(answers["scored"], own_answers["scored"], strict=True))
    drift = max(abs(float(ours[0]) - float(theirs[0])) for ours, theirs in pairs)
    print(f"{rows} rows; log-likelihoods differ by at most {drift:.1e}\n{scores}\n{own_scores}")
    assert len(pairs) == rows
    assert drift < 1e-3
    assert answers["written"] == own_answers["written"]
    for task, score in (("scored", "acc,none"), ("written", "exact_match,last-number")):
        assert scores[task][score] == own_scores[task][score]

    assert await calls_by_route(front) == {
        ("batch", "signal:eval", "tpu", "ok"): rows,
        ("interactive", "default", "gpu", "ok"): rows,
    }
