"""A tiny Llama that has learned a few answers by heart, to put chosen text through real parsers.

Ask it greedily, with a question as the only user message or as a completion's prompt. Our workers
and vLLM can both serve its folder.
"""

import re

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|im_end|>"
CONTEXT_TOKENS = 2048
# The parsers qwen3, deepseek_r1, hermes, qwen3_coder and llama3_json look these up as single
# tokens. The markers of granite and pythonic are ordinary text.
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>")

# It leaves out tools and system messages, so that neither changes the prompt that was learned.
_TEMPLATE = """\
{%- for message in messages if message.role != 'system' -%}
{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor -%}
{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"""
_MAX_STEPS = 1000
# How far each right logit must lead, so that no engine's rounding can change a greedy answer.
_MIN_MARGIN = 2.0


def train(folder, answers, completions=None):
    """Saves a model that gives `answers[question]` in chat, and `completions[prompt]` otherwise.

    An answer is raw text, with the markers that its parser reads. The same input gives the same
    weights.
    """
    completions = completions or {}
    tokenizer = _tokenizer([*answers, *answers.values(), *completions, *completions.values()])
    texts = completions | {
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        ): answer
        for question, answer in answers.items()
    }
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT_TOKENS,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    pairs = [(tokenizer.encode(key), tokenizer.encode(text + END)) for key, text in texts.items()]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Sums then keep their order, and a busy machine stalls no step.
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = transformers.LlamaForCausalLM(config)
            _memorize(model, pairs)
    finally:
        torch.set_num_threads(threads)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer(texts):
    """Each ASCII word is one token, and any other character takes a token for each byte."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|im_start|>", END],
        show_progress=False,
    )
    unmerged = "|".join([r"[^\x00-\x7f]", *map(re.escape, MARKERS)])
    pieces = [piece for text in texts for piece in re.split(unmerged, text)]
    core.train_from_iterator(["user", "assistant", *pieces], trainer)
    core.add_tokens(list(MARKERS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END, chat_template=_TEMPLATE
    )


def _memorize(model, pairs):
    width = max(len(prompt) + len(answer) for prompt, answer in pairs)
    tokens = torch.zeros(len(pairs), width, dtype=torch.long)
    in_answer = torch.zeros_like(tokens, dtype=torch.bool)
    for row, (prompt, answer) in enumerate(pairs):
        tokens[row, : len(prompt) + len(answer)] = torch.tensor(prompt + answer)
        in_answer[row, len(prompt) : len(prompt) + len(answer)] = True
    wanted = tokens[in_answer]
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    for _ in range(_MAX_STEPS):
        logits = model(tokens[:, :-1], use_cache=False).logits[in_answer[:, 1:]]
        best = logits.topk(2)
        margins = best.values[:, 0] - best.values[:, 1]
        if torch.equal(best.indices[:, 0], wanted) and margins.min() > _MIN_MARGIN:
            return
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, wanted).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    raise AssertionError(f"The model has not learned its answers after {_MAX_STEPS} steps.")
