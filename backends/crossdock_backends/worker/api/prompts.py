"""Turns what callers send into checked token ids."""

from collections.abc import Iterable
from typing import Any

import msgspec

from crossdock_backends.worker.api import bodies
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.loading import Model

GIVEN_IDS = "kv_transfer_params.prompt_token_ids"


def split_texts(texts: bodies.Texts, param: str) -> list[str | list[int]]:
    """OpenAI's four forms (a text, token ids, or a list of either) as one list."""
    if isinstance(texts, str):
        return [texts]
    ids = [item for item in texts if isinstance(item, int)]
    items = [item for item in texts if not isinstance(item, int)]
    if ids and items:
        raise RequestError(f"'{param}' mixes token ids with texts or lists.", param=param)
    if len(items) > bodies.MAX_TEXTS:
        raise RequestError(f"'{param}' has more than {bodies.MAX_TEXTS} items.", param=param)
    return items or [ids]


def tokenize(model: Model, text: str | list[int], param: str) -> list[int]:
    tokens = model.tokenizer.encode(text) if isinstance(text, str) else text
    if not text or not tokens:
        raise RequestError(f"'{param}' must not be empty or have an empty item.", param=param)
    check_vocabulary(model, tokens, param)
    return tokens


def tokenize_chat(
    model: Model, body: bodies.ChatBody | bodies.TokenizeBody, given: list[int] | None = None
) -> list[int]:
    """The prompt of a chat. `given` ids replace it, but its messages are still checked."""
    messages = [_plain(each, f"messages[{at}]") for at, each in enumerate(body.messages or ())]
    if body.continue_final_message and body.add_generation_prompt:
        raise RequestError(
            "'continue_final_message' needs 'add_generation_prompt': false.",
            param="continue_final_message",
        )
    if given is not None:
        return tokenize(model, given, GIVEN_IDS)
    effort = body.reasoning_effort
    thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    tokens = model.tokenizer.encode_chat(
        messages,
        thinking | body.chat_template_kwargs,
        tools=msgspec.to_builtins(body.tools),
        opens_answer=body.add_generation_prompt,
        leaves_open=body.continue_final_message,
    )
    return tokenize(model, tokens, "messages")


def check_vocabulary(model: Model, tokens: Iterable[int], param: str) -> None:
    for token in tokens:
        if not 0 <= token < model.vocab_size:
            raise RequestError(
                f"Token id {token} in '{param}' is not between 0 and {model.vocab_size - 1}.",
                param=param,
            )


def check_length(model: Model, prompt_tokens: int, new_tokens: int, param: str) -> None:
    if prompt_tokens + new_tokens > model.max_model_len:
        answer = f", and {new_tokens} more are needed for the answer" if new_tokens else ""
        raise RequestError(
            f"This model's maximum context length is {model.max_model_len} tokens, "
            f"but '{param}' has {prompt_tokens}{answer}.",
            param=param,
            code="context_length_exceeded",
        )


def _plain(message: bodies.Message, place: str) -> dict[str, Any]:
    content = "" if message.content is None and message.tool_calls else message.content
    if content is None:
        raise RequestError(f"'{place}.content' is missing.", param=f"{place}.content")
    if not isinstance(content, str):
        for at, part in enumerate(content):
            if part.type != "text" or part.text is None:
                raise bodies.unsupported(f"{place}.content[{at}]", "a part that is not text")
        content = "\n".join(part.text or "" for part in content)
    plain = {
        "role": "system" if message.role == "developer" else message.role,
        "name": message.name,
        "reasoning_content": message.reasoning or message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": list(map(_plain_call, message.tool_calls or ())),
    }
    return {name: value for name, value in plain.items() if value} | {"content": content}


def _plain_call(call: bodies.ToolCall) -> dict[str, Any]:
    """A tool call with its arguments as an object, as templates expect.

    Arguments that were cut short stay text.
    """
    try:
        arguments = msgspec.json.decode(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = call.function.arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
