"""The forms in which models write reasoning and tool calls, and a real engine that parses each.

VLLM_SERVE is a command such as `vllm serve`, to which the model and flags are appended.
VLLM_PYTHON is the command of a Python that can import vLLM, which gpt-oss needs.
"""

import asyncio
import json
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from support.engine import MODEL
from support.real_engines import start_engine
from support.stack import CROSSDOCK


@dataclass(frozen=True)
class Parsers:
    """An engine's reasoning parser and tool parser, and the raw text that they read.

    `write(reasoning, text, calls)` gives an answer, where a call is a name and its arguments.
    `no_reasoning` holds the request fields that announce an answer without reasoning.
    `variable` is the environment variable that starts vLLM, or None for our torch worker.
    """

    reasoning: str | None
    tools: str | None
    write: Callable[[str, str, list[tuple[str, dict]]], str]
    no_reasoning: dict = field(default_factory=dict)
    variable: str | None = "VLLM_SERVE"

    @property
    def dialect(self):
        return "vllm" if self.variable else "crossdock"

    @property
    def is_available(self):
        return not self.variable or bool(os.environ.get(self.variable))


def _think(reasoning):
    return reasoning and f"<think>\n{reasoning}\n</think>\n\n"


def _hermes(reasoning, text, calls):
    objects = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
    return _think(reasoning) + text + "\n".join(f"<tool_call>\n{o}\n</tool_call>" for o in objects)


def _qwen3_coder(reasoning, text, calls):
    def call(name, given):
        values = "".join(f"<parameter={key}>\n{given[key]}\n</parameter>\n" for key in given)
        return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"

    return _think(reasoning) + text + "\n".join(call(*each) for each in calls)


def _granite_llama3(reasoning, text, calls):
    thought = reasoning and f"Here is my thought process: {reasoning} Here is my response: "
    objects = "; ".join(json.dumps({"name": name, "parameters": given}) for name, given in calls)
    return thought + text + (objects and f"<|python_tag|>{objects}")


def _deepseek_r1(reasoning, text, calls):
    """Its parser takes everything for reasoning until the closing marker."""
    return (_think(reasoning) or "</think>") + text


def _pythonic(reasoning, text, calls):
    def call(name, given):
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in given.items())})"

    return f"[{', '.join(call(*each) for each in calls)}]" if calls else text


def _harmony(reasoning, text, calls):
    messages = [f"<|channel|>analysis<|message|>{reasoning}"] if reasoning else []
    messages += [f"<|channel|>final<|message|>{text}"] if text else []
    for name, given in calls:
        head = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
        messages.append(f"{head}<|message|>{json.dumps(given)}")
    return "<|end|><|start|>assistant".join(messages) + ("<|call|>" if calls else "<|return|>")


_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}

PARSERS = {
    "worker": Parsers(None, "hermes", _hermes, variable=None),
    "qwen3+hermes": Parsers("qwen3", "hermes", _hermes, _NO_THINKING),
    "qwen3+qwen3_coder": Parsers("qwen3", "qwen3_coder", _qwen3_coder, _NO_THINKING),
    "granite+llama3_json": Parsers("granite", "llama3_json", _granite_llama3),
    "deepseek_r1": Parsers("deepseek_r1", None, _deepseek_r1),
    "pythonic": Parsers(None, "pythonic", _pythonic),
    "gpt-oss": Parsers("openai_gptoss", "openai", _harmony, variable="VLLM_PYTHON"),
}


def write_parrot(folder, cases):
    from support.parrot import train  # Importing torch takes seconds.

    train(folder, *_scripts(cases))


async def start_parsing_engine(stack, parsers, cases):
    """An engine with the token API and these parsers, whose model gives the answers of `cases`."""
    folder = stack.path("model")
    if parsers.variable == "VLLM_PYTHON":
        folder.mkdir()
        answers, completions = _scripts(cases)
        (folder / "answers.json").write_text(json.dumps(answers | completions))
        script = [Path(__file__).with_name("scripted_gpt_oss.py")]
    else:
        await asyncio.to_thread(write_parrot, folder, cases)
        script = []
    if not parsers.variable:
        command = [*CROSSDOCK, "worker", "--framework=torch", "--device=cpu", "--threads=1"]
        command += [f"--model={folder}", f"--served-name={MODEL}", "--http=127.0.0.1:{port}"]
        return await start_engine(stack, command)
    command = [*shlex.split(os.environ[parsers.variable]), *script]
    command += [folder, "--host=127.0.0.1", "--port={port}", f"--served-model-name={MODEL}"]
    command += ["--enable-scale-out", "--dtype=float32"]
    if parsers.reasoning:
        command.append(f"--reasoning-parser={parsers.reasoning}")
    if parsers.tools:
        command += ["--enable-auto-tool-choice", f"--tool-call-parser={parsers.tools}"]
    return await start_engine(stack, command, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


def _scripts(cases):
    """The answers to chat questions, and the continuations of prompts."""
    answers = {c.body["messages"][0]["content"]: c.raw for c in cases if "messages" in c.body}
    return answers, {c.body["prompt"]: c.raw for c in cases if "prompt" in c.body}
