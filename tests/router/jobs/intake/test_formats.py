import csv
import gzip
import io
import json
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_router.jobs.intake.ingest import ingest
from crossdock_router.jobs.intake.text import BadFile, find_encoding
from crossdock_router.jobs.storage.records import Line, Reading
from support.stack import chat

PROMPTS = ["Café, s'il vous plaît", 'She said "no"; twice\nand left', "third"]
LINES = [
    {"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions", "body": chat(prompt)}
    for n, prompt in enumerate(PROMPTS, 1)
]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
EXPECTED = [(line["custom_id"], line["body"]) for line in LINES]
PLAIN = {"model": "parrot", "prompt_field": "question"}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ingest")

    def read(data, filename="", **reading):
        """The lines, or the problems as text."""
        (folder / "upload").write_bytes(data.encode() if isinstance(data, str) else data)
        checked = ingest(folder / "upload", folder, Reading(**reading), filename=filename)
        if checked.problems:
            return "\n".join(map(str, checked.problems))
        lines = msgspec.json.Decoder(Line).decode_lines((folder / "input").read_bytes())
        lines.sort(key=lambda line: line.number)
        return [(line.custom_id, json.loads(bytes(line.body))) for line in lines]

    return read


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


BATCH_FORMS = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "cp1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines and Ctrl-Z": "\n \n" + CLEAN.replace("\n", " \r\n\r\n") + "\x1a",
    "joined files": "".join(f"\ufeff{line}" for line in CLEAN.splitlines(keepends=True)),
    "array": json.dumps(LINES),
    "pretty array": json.dumps(LINES, indent=2).replace("\n", "\r\n"),
    "pretty objects": "\n".join(json.dumps(line, indent=2) for line in LINES),
    "trailing commas": CLEAN.replace("}\n", "},\n"),
    "no /v1": CLEAN.replace("/v1/", "/"),
    "no slash": CLEAN.replace("/v1/", "v1/"),
    "whole URL": CLEAN.replace("/v1/", "https://api.example/v1/"),
    "no url or method": "\n".join(
        json.dumps({"custom_id": int(n), "body": b}) for n, b in EXPECTED
    ),
    "stream": CLEAN.replace('"model"', '"stream": true, "model"'),
}


@pytest.mark.parametrize("form", BATCH_FORMS)
def test_batch_lines_read_the_same_however_they_were_saved(read, form):
    assert read(BATCH_FORMS[form]) == EXPECTED


ROWS = [["id", "question"], *([f"q{n}", prompt] for n, prompt in enumerate(PROMPTS))]
PLAIN_FORMS = {
    "JSON Lines": "\n".join(json.dumps({"question": p, "answer": 1}) for p in PROMPTS),
    "JSON array": json.dumps([{"question": prompt} for prompt in PROMPTS], indent=1),
    "CSV": table(ROWS),
    "semicolons in cp1252": table(ROWS, ";").encode("cp1252"),
    "Excel's Unicode text": table(ROWS, "\t").encode("utf-16"),
    "sep line": "sep=;\r\n" + table(ROWS, ";"),
    "title and empty rows": "My questions,\n,\n" + table(ROWS) + ",\n,\n",
    "header's case and spaces": table([["ID", " Question "], *ROWS[1:]]),
    "empty last columns": table([[*row, "", ""] for row in ROWS]),
    "repeated header": table([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "one column": table([row[1:] for row in ROWS]),
    "one column, semicolon locale": table([row[1:] for row in ROWS], ";"),
}


@pytest.mark.parametrize("form", PLAIN_FORMS)
def test_plain_rows_read_the_same_however_they_were_saved(read, form):
    assert read(PLAIN_FORMS[form], **PLAIN) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_the_encoding_is_found_wherever_a_chunk_ends(tmp_path, encoding):
    path = tmp_path / "upload"
    ending = "é" if encoding == "cp1252" else "é😊" * 9
    for ascii_letters in range(40, 56):
        prompt = "a" * ascii_letters + ending
        path.write_bytes(f"question\n{prompt}".encode(encoding))
        assert path.read_text(find_encoding(path, chunk_bytes=16)) == f"question\n{prompt}"


@pytest.mark.parametrize("before", ["", "id\t"])
def test_a_tsv_file_that_does_not_quote_is_read_as_written(read, before):
    prompts = ['"Whole"', '"Great" product', '"never closed', 'a 5" nail']
    data = "".join(f"{before}{cell}\n" for cell in ["question", *prompts])
    found = read(gzip.compress(data.encode("utf-16")), "in.tsv.gz", **PLAIN)
    assert [body["messages"][0]["content"] for _, body in found] == prompts


def test_a_template_fills_fields_once_and_settings_apply_to_every_row(read):
    row = json.dumps({"id": 7, "turns": ["{id} stays"], "n": 2})
    settings = {"model": "m", "system": "Be brief.", "max_tokens": 9, "temperature": 0.0}
    ((custom_id, body),) = read(row, template="{{x}} {turns.0} {n}", id_field="id", **settings)
    assert (custom_id, body["max_tokens"], body["temperature"]) == ("7", 9, 0)
    assert [turn["content"] for turn in body["messages"]] == ["Be brief.", "{x} {id} stays 2"]


@pytest.mark.parametrize(
    ("data", "reading", "problem"),
    [
        ("", {}, "the file has no requests"),
        (" [ ]\n", {}, "the file has no requests"),
        ("[1]\n" + CLEAN, {}, "line 1: expected a JSON object, found an array"),
        (CLEAN[:40] + "\n" + CLEAN, {}, "line 1: not valid JSON"),
        (json.dumps(LINES, indent=1)[:-2], {}, "the array never closes"),
        (json.dumps(LINES, indent=1).replace('"third"', "third"), {}, "line 39: not valid JSON"),
        ("# my job\n" + CLEAN, {}, "line 1: not valid JSON: it has no comments"),
        ('{"question": "a", "answer": NaN}', PLAIN, "no NaN or Infinity"),
        (CLEAN.replace("POST", "GET", 1), {}, "line 1: the method must be POST"),
        (CLEAN.replace("chat/completions", "images"), {}, "line 3: `url` is '/v1/images'"),
        (CLEAN.replace("messages", "msgs"), {}, "line 2: the body has no `messages`"),
        (CLEAN.replace('"custom_id": "2", ', ""), {}, "line 2: has no `custom_id`"),
        (CLEAN.replace('"parrot"', "null"), {}, "line 1: the body has no `model`"),
        ('{"body":' + "[" * 100_000 + "]" * 100_000 + "}", {}, "nested too deeply"),
        (CLEAN.encode() + b"\xe9\n", {}, "line 4: the text is not valid UTF-8"),
        ("question\nДля жизни?\n".encode("cp1251") + b"\xef\xf0\xe8\xe2", PLAIN, "not valid UTF-8"),
        (b"\n\xe9\n" + CLEAN.encode(), {}, "line 2: the text is not valid UTF-8"),
        ("question\na\n".encode("utf-8-sig") + b"\xe9", PLAIN, "line 3: the text is not valid"),
        (CLEAN.encode("utf-16") + b"x", {}, "line 4: the text is not valid UTF-16"),
        (gzip.compress(CLEAN.encode())[:-12], {}, "damaged or cut short"),
        (b"PK\x03\x04...", PLAIN, "Excel workbook"),
        (PLAIN_FORMS["JSON Lines"], {}, "line 1: has no `body` (its fields: question, answer)"),
        (PLAIN_FORMS["JSON Lines"], {"prompt_field": "question"}, "give --model"),
        (PLAIN_FORMS["CSV"], {}, "give --model and --prompt-field"),
        (PLAIN_FORMS["CSV"], PLAIN | {"prompt_field": "q"}, "line 1 has 'id', 'question'"),
        ('{"question": ["a"]}', PLAIN, "such as question.0"),
        ("id,question\n1,Hello, world\n", PLAIN, "line 2: has 3 cells but the header has 2"),
        ('id,question\n1,"never closed\n2,b\n', PLAIN, "line 2: not valid CSV"),
        (
            'id\tquestion\n1\t"a\n2\tb\n3\t5"\n',
            PLAIN,
            "line 2: a quote that opens here and closes on line 4",
        ),
        ('question\ta\tb\n"x\t5"\tz\n', PLAIN, "line 2: a quote that opens here"),
        ('question\n"a\nb\n5"\n', PLAIN | {"filename": "a.tsv"}, "line 2: a quote that opens"),
        ('id\tquestion\n1\t"a" b\n2\t"c\nd"\n', PLAIN, "line 4: looks like part of a quoted"),
        ("id,question\n1,\n", PLAIN, "line 2: 'question' is empty"),
        ("question,Question\na,b\n", PLAIN, "two columns are named"),
        ("null\n" * 500, PLAIN | {"prompt_field": ""}, "stopped after 100 problems"),
    ],
    ids=lambda value: value if isinstance(value, str) and 0 < len(value) < 60 else "",
)
def test_a_bad_file_is_refused_with_the_cause_and_the_place(read, data, reading, problem):
    assert problem in read(data, **reading)


@pytest.mark.parametrize("asked", [False, True])
def test_a_check_whose_router_was_killed_ends_quietly(tmp_path, asked):
    (source := tmp_path / "job").write_text(CLEAN)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-m", "crossdock_router.jobs.intake.ingest"], **pipes
    ) as check:
        check.stdout.close()
        check.stdin.write(
            json.dumps([str(source), str(tmp_path), {}, [], "", None]).encode() * asked
        )
        check.stdin.close()
        assert check.stderr.read() == b""
    assert (tmp_path / "index").exists() == asked


@pytest.mark.full
def test_limits_stop_a_huge_line_and_a_gzip_bomb(read, tmp_path):
    huge = json.dumps({"custom_id": "x", "body": chat("x" * 65 * 2**20)})
    assert read(CLEAN + huge) == "line 4: longer than 32 MiB"
    assert read(f"[\n{huge}]") == "line 2: longer than 32 MiB"
    (tmp_path / "bomb").write_bytes(gzip.compress(b"\n" * 9 * 2**20))
    with pytest.raises(BadFile) as refused:
        find_encoding(tmp_path / "bomb", max_bytes=8 * 2**20)
    assert str(refused.value.problem) == "the file holds more than 8 MiB of text"


def test_an_array_larger_than_any_buffer_keeps_every_line(read):
    lines = [{"custom_id": str(n), "body": chat("é" * (n % 700))} for n in range(1500)]
    for indent in (None, 1):
        found = read(json.dumps(lines, indent=indent))
        assert found == [(line["custom_id"], line["body"]) for line in lines]


@given(
    st.lists(st.tuples(st.text(), st.sampled_from("ab")), min_size=1, max_size=8),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\n\n", None]),
)
def test_any_text_survives_any_saved_form_in_order(read, rows, encoding, ending):
    lines = [
        {"custom_id": f"{n}{text}", "body": chat(text, model=model)}
        for n, (text, model) in enumerate(rows)
    ]
    if ending is None:
        text = json.dumps(lines, ensure_ascii=False, indent=2)
    else:
        text = ending.join(json.dumps(line, ensure_ascii=False) for line in lines)
    assert read(text.encode(encoding)) == [(line["custom_id"], line["body"]) for line in lines]


@given(
    st.lists(st.text("ab ,;\t|\"'\né", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_cell_survives_csv(read, prompts, separator):
    data = table([["n", "question"], *enumerate(prompts)], separator)
    if isinstance(found := read(data, **PLAIN), str):
        # Stray quotes in unquoted TSV could have given the same bytes.
        assert separator == "\t" and "a quote that opens here" in found
        assert any("\t" in prompt and "\n" in prompt for prompt in prompts)
    else:
        assert [body["messages"][0]["content"] for _, body in found] == prompts


@given(st.data(), st.sampled_from([*BATCH_FORMS.values(), *PLAIN_FORMS.values()]), st.booleans())
def test_a_damaged_file_gives_lines_or_problems_and_never_a_crash(read, data, form, plain):
    form = form.encode() if isinstance(form, str) else form
    start = data.draw(st.integers(0, len(form)))
    damaged = form[:start] + data.draw(st.binary(max_size=4)) + form[start + 3 :]
    assert read(damaged, **(PLAIN if plain else {}))
