"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import Json
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.loading import Model


def detokenize(model: Model, fields: Json) -> Json:
    body = bodies.parse({"model": model.name} | fields, bodies.DetokenizeBody)
    prompts.check_vocabulary(model, body.tokens, "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens, keep_special=True)}


def tokenize(model: Model, fields: Json) -> Json:
    """The tokens of a text of any length, since callers ask in order to learn what fits."""
    body = bodies.parse({"model": model.name} | fields, bodies.TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either 'prompt' or 'messages'.", param="prompt")
    if body.prompt is not None:
        special = body.add_special_tokens is not False
        tokens = model.tokenizer.encode(body.prompt, add_special_tokens=special)
    elif not model.tokenizer.has_chat_template:
        raise RequestError(f"Model '{model.name}' has no chat template.", param="messages")
    elif body.add_special_tokens:
        raise bodies.unsupported("add_special_tokens", "the chat template adds them")
    else:
        tokens = prompts.tokenize_chat(model, body)
    return {
        "count": len(tokens),
        "max_model_len": model.max_model_len,
        "tokens": tokens,
        "token_strs": model.tokenizer.pieces(tokens) if body.return_token_strs else None,
    }
