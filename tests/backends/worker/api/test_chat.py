import pytest

ASK = {
    "model": "tiny",
    "messages": [{"role": "user", "content": "Which quay?"}],
    "temperature": 0,
    "max_tokens": 12,
}


async def test_a_reply_continues_the_chat_template_and_counts_its_tokens(worker):
    prompt = "user: Which quay?\nassistant:"
    reply = await worker.sdk.chat.completions.create(**ASK)
    plain = await worker.sdk.completions.create(
        model="tiny", prompt=prompt, temperature=0, max_tokens=12
    )
    assert reply.choices[0].message.content == plain.choices[0].text
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 12)


async def test_a_stream_gives_the_same_text_then_a_finish_reason_then_usage(worker):
    ask = ASK | {"temperature": 1, "seed": 3, "max_tokens": 40}
    whole = await worker.sdk.chat.completions.create(**ask)
    stream = await worker.sdk.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert "".join(it.choices[0].delta.content for it in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens


async def test_a_stream_has_no_usage_chunk_unless_asked(worker):
    stream = await worker.sdk.chat.completions.create(**ASK, stream=True)
    assert all([chunk.choices and chunk.usage is None async for chunk in stream])


async def test_a_seed_repeats_n_different_choices(worker):
    ask = ASK | {"temperature": 1.5, "seed": -7, "n": 3}
    first, second = [await worker.sdk.chat.completions.create(**ask) for _ in range(2)]
    texts = [choice.message.content for choice in first.choices]
    assert texts == [choice.message.content for choice in second.choices]
    assert len(set(texts)) == 3
    assert [choice.index for choice in first.choices] == [0, 1, 2]


async def test_logprobs_rank_alternatives_and_spell_the_answer_in_bytes(worker):
    reply = await worker.sdk.chat.completions.create(**ASK, logprobs=True, top_logprobs=3)
    entries = reply.choices[0].logprobs.content
    assert len(entries) == 12
    for entry in entries:
        ranked = [other.logprob for other in entry.top_logprobs]
        assert ranked == sorted(ranked, reverse=True)
        assert (len(ranked), ranked[0]) == (3, entry.logprob)
    spelt = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert spelt == reply.choices[0].message.content


async def test_an_end_token_stops_the_answer_unless_ignored(worker):
    ask = ASK | {"logit_bias": {"256": 100}}
    ended = await worker.sdk.chat.completions.create(**ask)
    assert (ended.choices[0].finish_reason, ended.choices[0].message.content) == ("stop", "")
    ignored = await worker.sdk.chat.completions.create(**ask, extra_body={"ignore_eos": True})
    assert (ignored.choices[0].finish_reason, ignored.usage.completion_tokens) == ("length", 12)


async def test_max_completion_tokens_wins_and_no_limit_fills_the_context(worker):
    limited = await worker.sdk.chat.completions.create(**ASK, max_completion_tokens=3)
    assert limited.usage.completion_tokens == 3
    unlimited = await worker.sdk.chat.completions.create(
        **ASK | {"max_tokens": None}, extra_body={"ignore_eos": True}
    )
    assert unlimited.usage.total_tokens == 320


@pytest.mark.parametrize(
    ("change", "prompt"),
    [
        ({"extra_body": {"chat_template_kwargs": {"mood": "dry"}}}, "user: Which quay?\n(dry) "),
        ({"messages": [{"role": "developer", "content": "a"}]}, "system: a\n"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 2}]},
            "user: a\na\n",
        ),
    ],
)
async def test_template_variables_roles_and_text_parts_reach_the_template(worker, change, prompt):
    reply = await worker.sdk.chat.completions.create(**ASK | change)
    assert reply.usage.prompt_tokens == len(prompt + "assistant:")
