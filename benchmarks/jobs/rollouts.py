"""Whether each rollout names the weights that wrote it, while real vLLM's weights are replaced.

    VLLM_SERVE="vllm serve" python -m benchmarks rollouts

Each step has a tiny model with random weights of its own. The update comes while answers are being
written, and vLLM keeps those requests. Every answer's log-probabilities are then computed again
with transformers, under the weights of the revision that its result names.
"""

import argparse
import os
import shlex
from collections import Counter
from pathlib import Path

import torch
import transformers
import uvloop

from backends.worker.tiny_models import save_tiny
from benchmarks.processes import log_only_errors
from support.engine import MODEL
from support.real_engines import start_engine, temporary_stack
from support.stack import collect, job_file, policy, pool

TOLERANCE = 0.01
FIELDS = {"n": 2, "max_tokens": 24, "ignore_eos": True, "logprobs": True, "return_token_ids": True}


def save_checkpoint(folder: Path, step: int) -> transformers.PreTrainedModel:
    save_tiny("llama", folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.head_dim, config.initializer_range = 32, 0.2  # vLLM has no kernel for smaller heads.
    torch.manual_seed(step)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def was_written_by(model: transformers.PreTrainedModel, answer: dict) -> bool:
    prompt = answer["prompt_token_ids"]
    for choice in answer["choices"]:
        ids = choice["token_ids"]
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(ids)), ids]
        given = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
        if (expected - given).abs().max() > TOLERANCE:
            return False
    return True


async def run(updates: int) -> None:
    async with temporary_stack() as stack:
        names = [f"step-{step}" for step in range(updates + 1)]
        models = {name: save_checkpoint(stack.folder / name, n) for n, name in enumerate(names)}
        flags = ("--served-model-name", MODEL, "--port", "{port}", "--enable-scale-out")
        command = [*shlex.split(os.environ["VLLM_SERVE"]), stack.folder / names[0], *flags]
        engine = await start_engine(stack, command, VLLM_SERVER_DEV_MODE="1")

        async def update(name: str) -> None:
            load = {
                "method": "reload_weights",
                "kwargs": {"weights_path": f"{stack.folder / name}"},
            }
            for path, body in (
                ("pause?mode=keep", None),
                ("collective_rpc", load),
                ("update_weight_version", {"new_version": name}),
                ("resume", None),
            ):
                async with stack.session.post(f"{engine.url}/{path}", json=body) as reply:
                    assert reply.ok, await reply.text()

        await update(names[0])
        front = await stack.router(policy(pool(engine.url, max_concurrency=16)))
        data, jobs = job_file([f"Name port {n}." for n in range(200)], **FIELDS), {}
        for name, following in zip(names, [*names[1:], None], strict=True):
            required = await front.client.submit_job(data, revision=name)
            await front.job_reaches(required.id, lambda job: job.completed)
            free = await front.client.submit_job(job_file(["Name a ship."] * 8, **FIELDS))
            jobs |= {required.id: name, free.id: None}
            if following:
                await update(following)
            await front.client.wait_for_job(free.id)
        counts = Counter[str]()
        for job_id, required_name in jobs.items():
            if not (await front.client.get_job(job_id)).ended:
                await front.client.cancel_job(job_id)
            await front.client.wait_for_job(job_id)
            for result in await collect(front.client.results(job_id)):
                if result["response"]:
                    counts[verdict(result, required_name, models)] += 1
    print(f"{updates} updates")
    for what, count in sorted(counts.items()):
        print(f"  {what}: {count}")


def verdict(result: dict, required: str | None, models: dict) -> str:
    kind, named = "required" if required else "not required", result["crossdock"].get("revision")
    if result["error"]:
        return f"{kind}, FAILED with {result['error']['code']}"
    if required not in (None, named) or not named:
        return f"{kind}, WRONG: names {named}"
    if "," in named:
        return f"{kind}, names several revisions"
    is_right = was_written_by(models[named], result["response"]["body"])
    return f"{kind}, {'names the right revision' if is_right else 'WRONG: other weights wrote it'}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--updates", type=int, default=20)


def main(options: argparse.Namespace) -> None:
    log_only_errors()
    uvloop.run(run(options.updates))
