import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.worker.serving import events


async def complete(worker, **fields):
    # Not through the SDK's strict types, which lack the nulls that OpenAI itself sends for `echo`.
    body = {"model": "tiny", "temperature": 0} | fields
    async with worker.http.post("/v1/completions", json=body) as reply:
        assert reply.status == 200, await reply.text()
        return await events(reply) if fields.get("stream") else await reply.json()


async def test_scoring_as_lm_eval_asks_equals_transformers(worker, tiny):
    prompts = [[5, 9, 200, 31] * 20, [7, 7, 3]]
    await complete(worker, prompt=prompts)  # A cached prefix must not cost the prompt its scores.
    reply = await complete(worker, prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1234)
    reference = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        with torch.no_grad():
            logprobs = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert scores[0] is None
        assert tops[0] is None
        expected = [logprobs[at, token].item() for at, token in enumerate(prompt[1:])]
        assert scores[1:-1] == pytest.approx(expected, abs=1e-4)
        best = logprobs.max(-1).values.tolist()
        assert [max(top.values()) for top in tops[1:]] == pytest.approx(best, abs=1e-4)


async def test_zero_max_tokens_scores_the_prompt_and_adds_nothing(worker):
    reply = await complete(worker, prompt="né!", echo=True, logprobs=0, max_tokens=0)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("né!", "length")
    assert choice["logprobs"]["tokens"] == ["n", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2]
    assert reply["usage"]["completion_tokens"] == 0


async def test_choices_come_prompt_by_prompt_and_each_prompt_is_counted_once(worker):
    reply = await worker.sdk.completions.create(
        model="tiny", prompt=["ab", "cde"], n=2, echo=True, extra_body={"ignore_eos": True}
    )
    assert [(it.index, it.text[:2]) for it in reply.choices] == list(
        enumerate(["ab", "ab", "cd", "cd"])
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 4 * 16)


async def test_a_stop_string_ends_the_text_before_it(worker, llama):
    letters = {str(token): 30 for token in llama.tokenizer.encode("abcd")}
    ask = {"prompt": "x", "temperature": 2, "seed": 1, "max_tokens": 30, "logit_bias": letters}
    text = (await complete(worker, **ask))["choices"][0]["text"]
    stop = text[10:13]
    [choice] = (await complete(worker, **ask, stop=["never", stop]))["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")


async def test_a_stream_echoes_once_and_ends_with_done(worker):
    ask = {"prompt": "quay", "echo": True, "logprobs": 2, "max_tokens": 5}
    [whole] = (await complete(worker, **ask))["choices"]
    *chunks, last = await complete(worker, **ask, stream=True)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == whole["text"]
    offsets = [at for choice in choices for at in choice["logprobs"]["text_offset"]]
    assert offsets == whole["logprobs"]["text_offset"]
    assert (choices[-1]["finish_reason"], last) == ("length", "[DONE]")


async def test_usage_shows_a_reused_prefix(worker):
    ask = {"model": "tiny", "prompt": "a prefix that no other test sends, " * 2, "max_tokens": 1}
    replies = [await worker.sdk.completions.create(**ask) for _ in range(2)]
    assert [it.usage.prompt_tokens_details.cached_tokens for it in replies] == [0, 64]
