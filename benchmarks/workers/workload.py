"""The requests and the report that the worker benchmarks share. Standard library only."""

import random
import statistics
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WHO = ["The harbour pilot", "A night porter", "The old baker", "Our surveyor", "A young vet"]
_DID = ["repaired", "lost", "painted", "borrowed", "measured", "sold", "hid", "found"]
_WHAT = ["a brass lamp", "the ferry timetable", "two crates of pears", "a green bicycle"]
_WHEN = ["before dawn", "during the storm", "on market day", "after the wedding", "last winter"]


@dataclass(frozen=True)
class Request:
    """A prompt, and the length of its answer."""

    text: str
    max_tokens: int

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.text}]


def story_request(chance: random.Random, sentences: int, max_tokens: int) -> Request:
    notes = " ".join(
        " ".join(chance.choice(part) for part in (_WHO, _DID, _WHAT, _WHEN)) + "."
        for _ in range(sentences)
    )
    return Request(f"{notes} Write a long story, in several chapters, about this.", max_tokens)


def mixed_requests(round_number: int, count: int = 16) -> list[Request]:
    """Prompts of about 50 to 230 tokens and answers of 16 to 128, paired at random.

    Every round has new text, so a prefix cache saves only the chat template's opening.
    """
    chance = random.Random(round_number)
    answers = [16 + 112 * index // max(count - 1, 1) for index in range(count)]
    sentences = [1 + index % 16 for index in range(count)]
    chance.shuffle(answers)
    chance.shuffle(sentences)
    return [story_request(chance, *sizes) for sizes in zip(sentences, answers, strict=True)]


def rotated(names: list[str], round_number: int) -> list[str]:
    """Each round starts with another contender, so that drift in the machine hits all alike."""
    turn = round_number % len(names)
    return names[turn:] + names[:turn]


def print_rates(rates: dict[str, list[float]], baseline: str, target: float) -> bool:
    """Prints a table, and says whether both workers reach `target` times the baseline."""
    print(f"\n| contender | output tokens/s, median (range) | times {baseline} |\n|---|---|---|")
    met = True
    for name, own in rates.items():
        ratio = statistics.median(a / b for a, b in zip(own, rates[baseline], strict=True))
        spread = f"{statistics.median(own):.0f} ({min(own):.0f} to {max(own):.0f})"
        print(f"| {name} | {spread} | {ratio:.2f} |")
        met &= ratio >= target or not name.startswith("crossdock")
    print(f"\nTarget of {target} times {baseline}: {'met' if met else 'MISSED'}")
    return met
