"""One answer from many attempts.

A resumed answer is one model's own continuation, with nothing lost, repeated or misparsed. An
engine's reasoning and tool parsers cannot start in the middle of an answer, so `by_tokens` works
below them, and `by_text` runs only where there is none.
"""
