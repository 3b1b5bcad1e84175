"""A table goes in, and comes back with its values and types beside the answers."""

import base64
import csv
import datetime
import decimal
import gzip
import io
import json
import re
from array import array

import openpyxl
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crossdock import CrossdockError
from support.buckets import BUCKET, MockBucket, gcs_environment, s3_environment
from support.engine import MODEL

OURS = [
    "custom_id",
    "answer",
    "finish_reason",
    "error",
    "prompt_tokens",
    "completion_tokens",
    "pool",
]
TABLE = pa.table(
    {
        "code": ["007", "=1+1", None],
        "id": [2**63 - 1, None, -5],
        "at": pa.array([1, 2, 3], pa.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("1.10")] * 3,
        "tags": [["a"], [], None],
        "text": ["Zoë came", "reject this", "a\nb"],
    }
)
ASKED = ("--model", MODEL, "--prompt-field", "text")


async def table_of(front, source, spread=False, **options):
    job = await front.client.submit_job(
        source, **{"model": MODEL, "prompt_field": "text"} | options
    )
    await front.client.wait_for_job(job.id, timeout=30)
    return await front.client.results_table(job.id, spread=spread), list(job.warnings)


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("form", ["arrow", "pandas", "polars", "parquet"])
async def test_columns_come_back_as_they_went(front, tmp_path, form):
    pq.write_table(TABLE, tmp_path / "in.parquet")
    source = {
        "arrow": TABLE,
        "pandas": TABLE.to_pandas(types_mapper=pandas.ArrowDtype).set_axis([9, 4, 6]),
        "polars": polars.from_arrow(TABLE),
        "parquet": tmp_path / "in.parquet",
    }[form]
    table, _ = await table_of(front, source)
    index = ["__index_level_0__"] * (form == "pandas")
    assert table.column_names == TABLE.column_names + index + OURS
    assert table.select(TABLE.column_names).cast(TABLE.schema) == TABLE
    assert table["answer"].to_pylist() == ["Zoë came", None, "a b"]
    assert table["error"][1].as_py().startswith("context_length_exceeded")


@pytest.mark.parametrize(
    "index",
    [
        [9, 4, 4],
        pandas.RangeIndex(10, 4, -2),
        pandas.Index(["x", "y", "z"], name="key"),
        pandas.MultiIndex.from_tuples([("x", 1), ("x", 2), ("y", 1)]),
    ],
    ids=["numbers", "range", "named", "levels"],
)
async def test_answers_can_be_assigned_back_to_their_frame(front, index):
    frame = pandas.DataFrame({"text": ["a", None, "c"]}, index=index)
    results = (await table_of(front, frame))[0].to_pandas()
    assert results.index.equals(frame.index) and results.index.names == frame.index.names
    frame["answer"] = results["answer"]
    assert frame["answer"].equals(frame["text"])


async def test_a_sample_and_a_frame_with_no_index_keep_their_places(front, tmp_path):
    frame = pandas.DataFrame({"text": [None, *(f"row {n}" for n in range(50))]})
    frame.to_parquet(tmp_path / "in.parquet")
    results = (await table_of(front, tmp_path / "in.parquet", sample=3))[0].to_pandas()
    assert results["answer"].tolist() == frame["text"][results.index].tolist()
    table, _ = await table_of(front, polars.DataFrame({"text": [None, "b", None, None, "e", None]}))
    assert table["answer"].to_pylist() == [None, "b", None, None, "e", None]


async def test_a_sheet_as_people_keep_it(front, tmp_path):
    day = datetime.date(2026, 1, 2)
    rows = [
        ["Reviews"],
        [],
        ["Id", " Text", "day"],
        ["007", "good", day],
        [],
        [8, "bad", None],
        ["Total", 2],
    ]
    path = workbook(tmp_path / "r.xlsx", [["notes"]], rows)
    table, warnings = await table_of(front, path, prompt_field=None, template="Say {text}")
    assert table.select(["Id", "day", "answer"]).to_pydict() == {
        "Id": ["007", "8", "Total"],
        "day": [day, None, None],
        "answer": ["Say good", "Say bad", "Say 2"],
    }
    assert warnings[0] == "1 empty row is skipped."
    assert warnings[1].endswith("r.xlsx, row 7.")
    with pytest.raises(CrossdockError, match=r"r\.xlsx, row 6: 'day' is empty"):
        await table_of(front, path, prompt_field="day")
    with pytest.raises(ValueError, match="has no sheet 'x'"):
        await table_of(front, path, sheet="x")


async def test_a_csv_file_says_what_is_odd_and_keeps_its_rows_aligned(front):
    data = b"```csv\nid,text,note,answer\n007,a,,x\n,,,\n\n8,b,,y\nTotal,,,\n```\n"
    table, warnings = await table_of(front, data, prompt_field=None, template="{text} {note}.")
    assert table.select(["id", "answer", "answer_2"]).to_pydict() == {
        "id": ["007", "8", "Total"],
        "answer": ["x", "y", ""],
        "answer_2": ["a .", "b .", "."],
    }
    assert warnings == [
        "The field 'note' is empty in every row.",
        "Skipped because the row is empty: line 4, line 5.",
        "Looks like a totals row, and will still run: line 7.",
        "Has no text for the template, and will still run: line 7.",
        "Skipped because the row is a code fence: line 8.",
    ]


async def test_rows_of_json_keep_exact_values_and_a_comment_is_named(front):
    rows = [
        {"text": "a", "id": 2**62 + 1, "mixed": 1, "big": 2**70},
        {"text": "b", "mixed": "x", "more": {}},
    ]
    data = "\n".join(map(json.dumps, rows)).encode()
    assert (await table_of(front, data))[0].select(["id", "mixed", "big", "more"]).to_pydict() == {
        "id": [2**62 + 1, None],
        "mixed": ["1", "x"],
        "big": [str(2**70), None],
        "more": [None, "{}"],
    }
    with pytest.raises(CrossdockError, match=r"line 1: .*no comments"):
        await table_of(front, b"# my rows\n" + data)


async def test_a_pattern_joins_files_and_errors_name_them(front, tmp_path):
    pq.write_table(pa.table({"text": ["a"], "n": pa.array([1], pa.int8())}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"n": [2**40], "text": ["b"], "new": [True]}), tmp_path / "2.parquet")
    table, _ = await table_of(front, f"{tmp_path}/*.parquet")
    assert table.select(["n", "new"]).to_pydict() == {"n": [1, 2**40], "new": [None, True]}
    (tmp_path / "1.csv").write_bytes(b"\xef\xbb\xbfid,text\r\n1,a")
    (tmp_path / "2.csv.gz").write_bytes(gzip.compress(b"id,text\n2,b\n3,\n"))
    with pytest.raises(CrossdockError, match=r"2\.csv\.gz, line 3: 'text' is empty"):
        await table_of(front, f"{tmp_path}/*.csv*")
    (tmp_path / "3.csv").write_text("text,id\nc,4")
    with pytest.raises(ValueError, match=r"3\.csv has another header"):
        await table_of(front, f"{tmp_path}/*.csv")


async def test_answers_under_a_schema_spread_into_typed_columns(front, tpu):
    kinds = {
        "label": {"enum": ["a"]},
        "stars": {"type": ["integer", "null"]},
        "tags": {"type": "array"},
    }
    texts = ['{"label": "a", "stars": 5, "tags": [1]}', '{"label": "a", "sta']
    schema = {"type": "object", "properties": kinds}
    table, _ = await table_of(
        front, pa.table({"text": texts}), True, schema=schema, body={"top_p": 0.5}
    )
    assert table.select(kinds).to_pydict() == {
        "label": ["a", None],
        "stars": [5, None],
        "tags": ["[1]", None],
    }
    assert tpu.seen[0].body["response_format"]["json_schema"]["schema"] == schema
    assert tpu.seen[0].body["top_p"] == 0.5


@pytest.mark.parametrize(
    ("schema", "texts", "answers"),
    [
        ({"enum": ["positive", "né"]}, ['"positive"', '"n\\u00e9"'], ["positive", "né"]),
        ({"type": "integer"}, ["5.0", "five"], [5, None]),
    ],
)
async def test_answers_under_a_scalar_schema_are_plain_values(front, schema, texts, answers):
    table, _ = await table_of(front, pa.table({"text": texts}), schema=schema)
    assert table["answer"].to_pylist() == answers
    if None in answers:
        assert table["answer_text"].to_pylist() == [None, "five"]


@pytest.mark.parametrize("form", ["table", "csv"])
async def test_a_job_on_earlier_results_names_failed_rows_and_the_newer_column(front, form):
    given = {"text": ["a", "reject", "c"], "answer": ["1", "2", "3"], "error": ["own"] * 3}
    source, warnings = await table_of(front, pa.table(given))
    assert warnings == []
    place = "row 2"
    if form == "csv":
        source, place = source.to_pandas().to_csv(index=False).encode(), "line 3"
    _, warnings = await table_of(front, source, prompt_field=None, template="Check {answer}")
    assert warnings == [
        "The field 'answer' is an older column. The latest job wrote 'answer_2'.",
        f"Failed in an earlier job (see 'error_2'), and will still run: {place}.",
    ]
    with pytest.raises(CrossdockError, match=f"{place}: 'answer_2' is empty, since the row failed"):
        await table_of(front, source, prompt_field="answer_2")


async def test_stray_quotes_that_merge_rows_of_csv_are_named(front):
    _, warnings = await table_of(front, b'id,text\n1,"a\n2,b\n3,5"\n4,"Dear Al,\nyes, do"\n')
    assert warnings == ["Has a quoted cell that spans what look like several rows: line 2."]


async def test_rows_of_embeddings_go_in_groups_and_a_bad_one_fails_alone(front, tpu):
    tpu.too_long = lambda body: "reject" in json.dumps(body["input"])
    texts = ["x" * length for length in range(1, 100)] + ["reject"]
    table, _ = await table_of(front, pa.table({"text": texts}), route="embeddings")
    assert table["embedding"].to_pylist() == [[length, 0.5] for length in range(1, 100)] + [None]
    assert "embeddings" not in table.column_names
    assert len(tpu.seen) == 4 + 4
    assert sum(table["prompt_tokens"][:96].to_pylist()) == 96


@pytest.mark.parametrize("encoding", ["float", "base64"])
async def test_a_line_that_embeds_three_inputs_keeps_all_three_vectors(front, tpu, encoding):
    plain = tpu._embeddings

    def reversed_and_encoded(body):
        answer = plain(body)
        for item in answer["data"] if encoding == "base64" else ():
            item["embedding"] = base64.b64encode(array("f", item["embedding"])).decode()
        return answer | {"data": answer["data"][::-1]}

    tpu._embeddings = reversed_and_encoded
    lines = [
        {"custom_id": str(n), "url": "/v1/embeddings", "body": {"model": MODEL, "input": given}}
        for n, given in enumerate(["four", ["a", "bb", "ccc"]])
    ]
    job, _ = await front.run_job("\n".join(map(json.dumps, lines)).encode())
    three = [[1, 0.5], [2, 0.5], [3, 0.5]]
    table = await front.client.results_table(job.id)
    assert table["embeddings"].to_pylist() == [[[4, 0.5]], three]
    assert table["embedding"].to_pylist() == [[4, 0.5], None]
    printed = await front.cli("batch", "results", job.id, "--format", "csv")
    assert json.loads(list(csv.DictReader(io.StringIO(printed.out)))[1]["embeddings"]) == three


async def test_a_sample_has_its_own_rows(front):
    source = pa.table({"text": [f"row {n}" for n in range(20_000)]})
    table, _ = await table_of(front, source, sample=20)
    assert table["text"] == table["answer"]
    assert (len(table), max(map(int, table["custom_id"].to_pylist())) > 15_000) == (20, True)


@pytest.mark.parametrize(
    ("scheme", "environment"), [("s3", s3_environment), ("gs", gcs_environment)]
)
async def test_from_a_bucket_to_csv_in_a_bucket(stack, front, scheme, environment):
    bucket, data = await MockBucket().start(stack), io.BytesIO()
    pq.write_table(TABLE, data)
    bucket.blobs["in/1.parquet"] = data.getvalue()
    source, target = (f"{scheme}://{BUCKET}/{key}" for key in ("in/*.parquet", "out.csv"))
    done = await front.cli(
        "batch", "submit", source, *ASKED, "--output", target, **environment(bucket.url)
    )
    assert done.code == 0, done.err
    rows = list(csv.DictReader(io.StringIO(bucket.blobs["out.csv"].decode())))
    assert [(row["code"], row["id"]) for row in rows] == [
        ("007", str(2**63 - 1)),
        ("'=1+1", ""),
        ("", "-5"),
    ]
    assert (rows[0]["at"][-11:], rows[2]["text"]) == (".000000001Z", "a\nb")


async def test_a_bucket_is_read_with_the_users_aws_profile(stack, front):
    bucket, config = await MockBucket().start(stack), stack.path("aws-config")
    bucket.blobs["in.csv"] = b"text\na b\n"
    keys = "aws_access_key_id = from-profile\naws_secret_access_key = hush"
    config.write_text(f"[profile work]\nregion = eu-west-4\n{keys}\n[profile empty]\n")
    environment = {"AWS_ENDPOINT": bucket.url, "AWS_ALLOW_HTTP": "true"}
    environment |= {"AWS_CONFIG_FILE": str(config), "AWS_EC2_METADATA_DISABLED": "true"}

    async def submit(profile):
        asked = ("batch", "submit", f"s3://{BUCKET}/in.csv", *ASKED, "--dry-run")
        return await front.cli(*asked, AWS_PROFILE=profile, **environment)

    assert (await submit("work")).out.startswith("1 line")
    assert bucket.logins
    assert all(re.search(r"=from-profile/\d+/eu-west-4/", login) for login in bucket.logins)
    for profile, cause in {"wrok": "(wrok) could not be found", "empty": "credentials"}.items():
        refused = await submit(profile)
        assert refused.code and cause in refused.err and "Traceback" not in refused.err
