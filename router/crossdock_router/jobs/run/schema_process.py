"""The process that checks answers against JSON Schemas: one order and one verdict a line.

A tenant's schema can take exponential time or overflow the stack, which ends only this process.
"""

import functools
import json
import signal
import sys

import jsonschema_rs

MISMATCH, UNCHECKED = "schema_mismatch", "schema_unchecked"
_CPU_SECONDS = 1.0
_MESSAGE_CHARS = 300


@functools.lru_cache(16)
def _validator(schema: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)


def _not_json(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON number")


def verdict(schema: str, answers: list[str]) -> tuple[str, str] | None:
    """The error's code and message for the first answer that does not match."""
    try:
        validator = _validator(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error).partition("\n")[0][:_MESSAGE_CHARS]
        return UNCHECKED, f"The answer cannot be checked, because of its schema: {cause}"
    for answer in answers:
        try:
            validator.validate(json.loads(answer, parse_constant=_not_json))
        except jsonschema_rs.ValidationError as error:
            place = "".join(f".{step}" for step in error.instance_path)
            cause = f"${place}: {error.message}"[:_MESSAGE_CHARS]
            return MISMATCH, f"The answer does not match its schema at {cause}."
        except (ValueError, RecursionError) as error:
            return MISMATCH, f"The answer is not valid JSON: {error}."
    return None


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The router may be killed during a check.
    for order in sys.stdin.buffer:
        # The timer's signal ends the process. It counts CPU time, so a busy machine is no cause.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS * (1 + len(order) / 2**20))
        print(json.dumps(verdict(*json.loads(order))), flush=True)
