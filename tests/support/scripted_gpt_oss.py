"""vLLM's real API server for gpt-oss, with scripted tokens in place of the model.

    PYTHON_WITH_VLLM scripted_gpt_oss.py FOLDER [FLAGS OF vllm serve]

FOLDER holds `answers.json`, which maps each question to its raw answer in the harmony format. Only
the engine core, which is the scheduler and the model, is replaced. The routes, the harmony renderer
and parser, the detokenizer and the stop strings are vLLM's own. The vocabulary is gpt-oss's, taken
from the harmony library, so nothing is downloaded. It is written for vLLM 0.35.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import transformers
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from transformers.convert_slow_tokenizer import TikTokenConverter
from vllm.entrypoints.launchers.api_server.entry import main as serve
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists

HARMONY = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
_SPECIAL_IDS = range(199_998, 201_088)
_OTHER_ANSWER = "<|channel|>final<|message|>I have no answer to that, so ask me again.<|return|>"
_STEP_SECONDS = 0.005


def encode(text):
    return HARMONY.encode(text, allowed_special="all")


def write_model(folder):
    """The configuration and tokenizer of a gpt-oss model that has no weights."""
    ranks = folder / "vocabulary.tiktoken"
    with ranks.open("w") as file:
        for token in range(_SPECIAL_IDS.start):
            piece = bytes(HARMONY._inner.decode_bytes([token]))
            file.write(f"{base64.b64encode(piece).decode()} {token}\n")
    specials = [HARMONY.decode([token]) for token in _SPECIAL_IDS]
    core = TikTokenConverter(str(ranks), extra_special_tokens=specials).converted()
    assert [core.token_to_id(text) for text in specials] == list(_SPECIAL_IDS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|return|>")
    tokenizer.save_pretrained(folder)
    config = transformers.GptOssConfig(architectures=["GptOssForCausalLM"], num_hidden_layers=2)
    config.save_pretrained(folder)
    ends = encode("<|return|><|endoftext|><|call|>")
    transformers.GenerationConfig(eos_token_id=ends).save_pretrained(folder)


class ScriptedCore:
    """An engine core that gives every running request its next scripted token at each step."""

    def __init__(self, answers):
        self.engine_ranks_managed = [0]
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self._answers = answers
        self._running = {}
        self._has_work = asyncio.Event()

    async def add_request_async(self, request):
        self._running[request.request_id] = self._outputs(request)
        self._has_work.set()

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self._running.pop(request_id, None)

    async def get_output_async(self):
        while not self._running:
            self._has_work.clear()
            await self._has_work.wait()
        await asyncio.sleep(_STEP_SECONDS)
        outputs = [next(script) for script in self._running.values()]
        await self.abort_requests_async([each.request_id for each in outputs if each.finished])
        return EngineCoreOutputs(outputs=outputs, weight_version="default")

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def reset_mm_cache_async(self):
        pass

    def shutdown(self, timeout=None):
        pass

    def _outputs(self, request):
        prompt, params = request.prompt_token_ids, request.sampling_params
        text = HARMONY.decode(prompt)
        raw = next((raw for key, raw in self._answers.items() if key in text), _OTHER_ANSWER)
        script = encode(raw if raw.endswith("|>") else f"{raw}<|return|>")
        # Like a model, it goes on from the part of its answer that the prompt ends with.
        written = max(n for n in range(len(script)) if n == 0 or prompt[-n:] == script[:n])
        for count, token in enumerate(script[written:], 1):
            output = EngineCoreOutput(request.request_id, [token])
            if params.logprobs is not None:
                output.new_logprobs = _logprobs(token, written + count, params.logprobs)
            if token == params.eos_token_id:
                output.finish_reason = FinishReason.STOP
            elif token in params.all_stop_token_ids:
                output.finish_reason, output.stop_reason = FinishReason.STOP, token
            elif count == params.max_tokens:
                output.finish_reason = FinishReason.LENGTH
            yield output


def _logprobs(token, position, alternatives):
    """The sampled token and then the likeliest ones, with values that tell the positions apart."""
    tokens = [token, token, *range(1000, 1000 + alternatives)][: alternatives + 1]
    values = [-position / 100 - max(0, column - 1) for column in range(len(tokens))]
    return LogprobsLists(np.array([tokens]), np.array([values]), np.array([1]))


def main():
    folder = Path(sys.argv[1])
    write_model(folder)
    answers = json.loads((folder / "answers.json").read_text())
    EngineCoreClient.make_async_mp_client = lambda **options: ScriptedCore(answers)
    sys.argv[1:2] = ["--model", str(folder)]
    serve()


if __name__ == "__main__":
    main()
