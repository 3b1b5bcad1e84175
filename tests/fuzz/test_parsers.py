"""Whatever the bytes, each parser gives a sound result or its own clear error."""

import asyncio
import contextlib
import gzip
import json
import math
import re
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_backends.sse import EventSplitter, parse_event
from crossdock_policies.policy.durations import format_duration, parse_duration
from crossdock_policies.sim.traces import TraceError, read_trace
from crossdock_router.edges.http.multipart import Form
from crossdock_router.errors import RouterError
from crossdock_router.jobs.intake.ingest import ingest
from crossdock_router.jobs.storage.records import Line, Reading
from support.fuzzing import cut, cuts, damaged
from support.stack import chat, job_file

SSE = [
    b"data: {}",
    b"data:x",
    b"data",
    b"event: e",
    b": ping",
    b"id: 1",
    b"\n",
    b"\r\n",
    b"\r",
    b"\n\n",
]


def by_the_standard(stream):
    events, name, data = [], b"", []
    for line in re.split(rb"\r\n|\r|\n", stream):
        field, _, value = line.partition(b":")
        if not line:
            events.append((name, b"\n".join(data).strip()))
            name, data = b"", []
        elif field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    return [event for event in events if event[1]]


@given(st.lists(st.sampled_from(SSE), max_size=20).map(b"".join), cuts)
def test_events_are_those_of_the_standard_however_they_are_cut(stream, places):
    splitter = EventSplitter()
    events = [event for piece in cut(stream, places) for event in splitter.feed(piece)]
    parsed = [(name, data.strip()) for name, data in map(parse_event, events + splitter.end())]
    assert [event for event in parsed if event[1]] == by_the_standard(stream + b"\n\n")


def form_with(content):
    return (
        b'--edge\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--edge\r\n'
        b'Content-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n%b\r\n--edge--\r\n'
    ) % content


def read_form(pieces, kind=b"multipart/form-data; boundary=edge"):
    async def chunks():
        for piece in pieces:
            yield piece

    async def read():
        form = Form(
            SimpleNamespace(headers={"content-type": kind.decode(errors="replace")}, chunks=chunks)
        )
        return b"".join([piece async for piece in form.file()]), form.fields.get("purpose")

    return asyncio.run(read())


contents = st.lists(st.sampled_from([b"a", b"\r", b"\n", b"\r\n--", b"\r\n--edg", b"x--edge"])).map(
    b"".join
)


@given(contents, cuts)
def test_a_forms_file_arrives_whole_however_it_is_cut(content, places):
    assert read_form(cut(form_with(content), places)) == (content, "batch")


PARAMETERS = [b"; filename*=utf-8''%e2", b"; name*0=a; name*=b", b"; x*=nope''%ff"]
KIND = st.just(b"multipart/form-data; boundary=edge")


@given(damaged(contents.map(form_with), PARAMETERS), cuts, KIND | damaged(KIND, PARAMETERS))
def test_a_damaged_form_is_refused_or_gives_bytes_that_were_sent(data, places, kind):
    with contextlib.suppress(RouterError):
        assert read_form(cut(data, places), kind)[0] in data


def in_any_packing(samples, tokens=()):
    plain = st.sampled_from(samples)
    packed = st.sampled_from(
        [gzip.compress(samples[0], mtime=0), samples[0].decode().encode("utf-16")]
    )
    return damaged(plain, tokens) | damaged(packed)


def job_line(url, body):
    return json.dumps({"custom_id": "1", "url": url, "body": {"model": "m"} | body}).encode()


JOB_FILES = [
    job_file(["one", "two"], max_tokens=5, n=2),
    json.dumps([chat("one"), chat("two")], indent=1).encode(),
    job_line("/v1/responses", {"input": [{"role": "user", "content": "a"}], "tools": []}),
    job_line("/v1/completions", {"prompt": ["a", [1]], "max_tokens": 1}),
    job_line("/v1/embeddings", {"input": ["a", "b"]}),
    b'{"id": 1, "prompt": "one"}\n{"id": 2, "prompt": "two"}\n',
    b'custom_id,prompt,max_tokens,temperature\r\n1,"one, ""1""",5,0.5\r\n2,two,6,1\r\n',
    b"prompt\tsystem\none\tbe brief\n",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@given(in_any_packing(JOB_FILES))
def test_a_damaged_job_file_gives_problems_or_lines_that_can_be_read_back(folder, data):
    (folder / "upload").write_bytes(data)
    checked = ingest(folder / "upload", folder, Reading(model="m"))
    assert not msgspec.json.decode(msgspec.json.encode(checked), type=type(checked)).failure
    if not checked.problems:
        lines = msgspec.json.Decoder(Line).decode_lines((folder / "input").read_bytes())
        assert len({line.custom_id for line in lines}) == sum(p.lines for p in checked.parts) > 0


TRACES = [
    b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n"
    b"2023-11-16 18:15:50+01:00,3,1\n",
    b"time;input_tokens;output_tokens\n0,5;1.000;2\n1;3;4\n",
    b"time,input_tokens,output_tokens\n11/16/2023 6:15 PM,1,2\n18:15:46,1,2\n",
    b'{"timestamp": 0, "input_length": 5, "output_length": 1, "hash_ids": [1]}\n' * 2,
    b'[{"timestamp": "7", "input_length": 5, "output_length": 1, "crossdock": {"needs": ["n"]}}]',
]


@given(in_any_packing(TRACES, [b"inf", b"0001-01-01", b"9999-12-31"]))
def test_a_damaged_trace_gives_an_error_that_names_it_or_calls_in_order(data):
    try:
        times = [call.at for call in read_trace(data, "trace")]
    except TraceError as error:
        assert str(error).startswith("trace:")
    else:
        assert times == sorted(times) and times[0] == 0 and math.isfinite(times[-1])


@given(damaged(st.sampled_from([b"1h30m", b"0.5 s", b"3650d", b"2 days 1ms"])))
def test_a_damaged_duration_is_refused_or_can_be_written_back(data):
    try:
        seconds = parse_duration(data.decode(errors="replace"))
    except ValueError as error:
        assert re.search("duration|needs a unit", str(error))
    else:
        assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=0.001, rel=0)
