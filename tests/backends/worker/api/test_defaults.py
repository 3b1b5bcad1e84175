import dataclasses
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.worker.driving import answer_of, run_all
from crossdock_backends.worker.api.chat import ChatCall
from crossdock_backends.worker.api.completions import CompletionCall
from crossdock_backends.worker.api.token_api import GenerateCall, render
from crossdock_backends.worker.checkpoint import Checkpoint

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Name a port."}]}
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.5}


@pytest.fixture
def model(llama, tiny, tmp_path):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    given = SAMPLING | {"max_new_tokens": 30, "do_sample": False, "presence_penalty": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(given))
    return dataclasses.replace(llama, sampling_defaults=Checkpoint(tmp_path).sampling_defaults)


def test_render_states_the_models_defaults_unless_the_request_overrides_them(model):
    assert render(model, CHAT)["sampling_params"] == SAMPLING | {"max_tokens": 30}
    own = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    rendered = render(model, CHAT | own | {"max_completion_tokens": 40})
    assert rendered["sampling_params"] == {"max_tokens": 40}


def test_completions_keep_their_own_limit_and_generate_takes_only_the_models_limit(model):
    body = CompletionCall(model, {"model": "tiny", "prompt": "a"}).body
    assert (body.max_tokens, body.top_k) == (16, 20)
    call = GenerateCall(model, {"token_ids": [1], "sampling_params": {}})
    assert (call.sequences[0].max_tokens, call.body.top_k) == (30, 0)


def test_a_default_repetition_penalty_matches_transformers_and_survives_resuming(model, tiny):
    asked = CHAT | {"temperature": 0, "ignore_eos": True}
    run_all(model.stepper, [whole := ChatCall(model, asked).sequences[0]])
    expected = AutoModelForCausalLM.from_pretrained(tiny("llama")).generate(
        torch.tensor([whole.prompt]),
        attention_mask=torch.ones(1, len(whole.prompt)),
        max_new_tokens=30,
        repetition_penalty=1.5,
        eos_token_id=None,
    )
    assert whole.tokens == expected[0].tolist()

    sampling = render(model, asked)["sampling_params"] | {"max_tokens": 20}
    rest = GenerateCall(model, {"token_ids": whole.tokens[:-20], "sampling_params": sampling})
    run_all(model.stepper, rest.sequences)
    assert answer_of(rest.sequences[0]) == whole.tokens[-20:]
