import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_policies.facts import Facts
from crossdock_policies.fleet.affinity import prefix_hashes
from crossdock_policies.sim.recorded import RecordedCall
from crossdock_policies.sim.traces import TraceCall, TraceError, read_trace, trace_line

CSV = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2025-01-02 03:04:05.2500000,1200,7
2025-01-02 03:04:06.7500000,30,8
"""
JSON_LINES = """\
{"timestamp": 500, "input_length": 1200, "output_length": 7}
{"timestamp": 2000, "input_length": 30, "output_length": 8, "hash_ids": []}
"""
EXPECTED = [TraceCall(0, 1200, 7), TraceCall(1.5, 30, 8)]


@pytest.mark.parametrize(
    "saved",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200").encode(),
        ("Our trace,,\n\n" + CSV.lower().replace("1200", '"1,200"') + ",,\n").encode(),
        b"GeneratedTokens,Timestamp,ContextTokens\n8,11.5,30.0\n7,10,1200",
        gzip.compress(CSV.encode(), mtime=0),
        CSV.replace("2025-01-02", "1/22/2025").replace("1200", "1.2E+03").encode(),
        CSV.replace("2025-01-02", "2 Jan 2025").encode(),
        JSON_LINES.encode(),
        JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        json.dumps(list(map(json.loads, JSON_LINES.splitlines())), indent=2).encode(),
    ],
    ids=range(12),
)
def test_a_trace_as_people_save_it_means_the_same(saved):
    assert read_trace(saved, "t") == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "t: the trace has no calls"),
        ("a,b\n1,2", "t:1: expected CSV with the columns"),
        (CSV.replace("1200", "-3"), "t:2: '-3' is not a count"),
        (CSV.replace("1200", "1,200"), "t:2: expected 3 values, found 4"),
        (
            CSV.replace("2025-01-02", "01/02/2025", 1).replace("2025-01-02", "02/02/2025"),
            "t:3: '02/02/2025 03:04:06.7500000' could be day or month first",
        ),
        (JSON_LINES[:-20], "t:2: "),
        (JSON_LINES.replace("input_length", "input"), "t:1: Object missing required field"),
    ],
    ids=range(7),
)
def test_a_bad_trace_gets_its_line_and_cause(text, cause):
    with pytest.raises(TraceError) as caught:
        read_trace(text.encode(), "t")
    assert cause in str(caught.value)


def test_an_exported_call_reads_back_with_its_facts_and_without_its_headers():
    facts = Facts(model="m", prompt_tokens=2000, labels={"a": "b"}, headers={"x-user": "private"})
    prefix = prefix_hashes(b"x" * 8000)
    line = json.dumps(
        trace_line(RecordedCall(12, facts, frozenset("n"), None, "gpu", 9, 1, 2, prefix), 10)
    )
    (call,) = read_trace(line.encode(), "t")
    assert (call.output_tokens, call.facts.labels, call.needs) == (9, {"a": "b"}, {"n"})
    assert len(call.prefix) == 3
    assert "private" not in line


@given(st.sampled_from([CSV, JSON_LINES]), st.integers(0, 140), st.binary(max_size=4))
def test_a_damaged_trace_reads_or_names_its_source(text, at, noise):
    try:
        calls = read_trace(text.encode()[:at] + noise + text.encode()[at + 2 :], "t")
    except TraceError as error:
        assert str(error).startswith("t:")
    else:
        assert all(call.at >= 0 and call.prompt_tokens >= 0 for call in calls)
