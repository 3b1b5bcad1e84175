"""Answers cut at every event, on our worker and under each kind of parser in real vLLM.

vLLM's are skipped without VLLM_SERVE, or for gpt-oss without VLLM_PYTHON. See `support.parsers`.
"""

import pytest

from support.cut_answers import cases_for, check_resuming, cut_everywhere, faults
from support.parsers import PARSERS, start_parsing_engine

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("parsers", PARSERS.values(), ids=PARSERS)
async def test_no_cut_changes_an_answer_and_the_token_api_resumes(stack, parsers):
    if not parsers.is_available:
        pytest.skip(f"{parsers.variable} is not set")
    cases = cases_for(parsers)
    engine = await start_parsing_engine(stack, parsers, cases)
    with_api = await cut_everywhere(stack, engine.url, parsers.dialect, cases, token_api=True)
    without = await cut_everywhere(stack, engine.url, parsers.dialect, cases, token_api=False)
    assert faults(with_api + without) == []
    check_resuming(with_api)
