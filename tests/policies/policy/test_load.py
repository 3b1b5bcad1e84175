import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from crossdock_policies.policy import schema
from crossdock_policies.policy.load import PolicyError, json_schema, load_policy, policy_warnings

ROOT = Path(__file__).parents[3]
EXAMPLE = (ROOT / "examples/policy.yaml").read_text()
SMALL = """\
version: 1
pools:
  gpu:
    accelerator: gpu
    endpoints: [http://a:1]
lanes:
  interactive: {pools: [gpu]}
"""


def problems(text):
    with pytest.raises(PolicyError) as caught:
        load_policy(text, "p.yaml")
    return [str(problem) for problem in caught.value.problems]


def with_pool_key(line):
    return SMALL.replace("lanes:", f"    {line}\nlanes:")


def test_a_missing_lane_shares_the_pools_of_the_other():
    lanes = load_policy(SMALL, "p.yaml").lanes
    assert (lanes.batch.pools, lanes.batch.deadline) == (["gpu"], 86_400)


def test_reports_every_error_at_once_with_its_place():
    text = SMALL.replace("accelerator", "acelerator").replace("[gpu]", "[gpus], max_wait: 5") + (
        "classify:\n  - {name: a, when: 'modle == \"x\"', lane: batch}\nversion: 1\n"
    )
    assert [re.sub(r"(:\d+:\d+: .{14}).*", r"\1", problem) for problem in problems(text)] == [
        "p.yaml:4:5: unknown key 'a",
        "p.yaml:7:25: unknown pool '",
        "p.yaml:7:42: lanes.interact",
        "p.yaml:9:21: classify[0].wh",
        "p.yaml:10:1: duplicate key ",
    ]
    assert re.findall(r"did you mean '(\w+)'", " ".join(problems(text))) == [
        "accelerator",
        "gpu",
        "model",
    ]


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.encode("utf-16-be"),
        ("# café\n" + EXAMPLE).encode("cp1252"),
        EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace("\n", "\t\r"),
        EXAMPLE.replace("  ", "\u00a0 "),
        f"---\n{EXAMPLE}\n---\n",
        EXAMPLE.replace("6.00", "$6").replace(":8002", ":8002/v1/").replace("[tpu]", "tpu"),
        json.dumps(yaml.safe_load(EXAMPLE), indent="\t"),
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_means_the_same(saved):
    assert load_policy(saved, "p.yaml") == load_policy(EXAMPLE, "p.yaml")


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("priority: off", "priority", "off"),
        ("chip: 4090", "chip", "4090"),
        ("models: [1.10, no]", "models", {"1.10": "1.10", "no": "no"}),
        ("models: [a, b: org/b]", "models", {"a": "a", "b": "org/b"}),
        ("max_concurrency: 010", "max_concurrency", 10),
        ("max_concurrency: 1e3", "max_concurrency", 1000),
        ("max_concurrency: 1,000", "max_concurrency", 1000),
        ("engine: vLLM", "engine", "vllm"),
        ("features: [fp4, -logprobs]", "features", ["fp4", "-logprobs"]),
    ],
)
def test_yaml_never_guesses_a_type(line, key, value):
    assert getattr(load_policy(with_pool_key(line), "p").pools["gpu"], key) == value


def test_anchors_and_merges_work():
    text = "x-base: &base {accelerator: tpu, endpoints: [], chip: a}\n" + SMALL.replace(
        "lanes:", "  tpu: {<<: *base, chip: b}\nlanes:"
    )
    pool = load_policy(text, "p").pools["tpu"]
    assert (pool.accelerator, pool.chip) == ("tpu", "b")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("[1]", "expected a section"),
        (b"\x89PNG\x81\x00", "not text"),
        (SMALL + "\x00", "8:1: control character"),
        (SMALL + "tenants:\n", "`tenants` is empty"),
        (SMALL + "tenants: {a: {weight: 2}}", "exactly one of"),
        (SMALL + "tenants: {a: {key_env: K}, b: {key_env: K}}", "the same key"),
        (SMALL + "---\n" + SMALL, "a second YAML document"),
        (SMALL + "aliases: {a: b, b: c}", "points to the alias"),
        (SMALL + "plugins: [{name: nope}]", "no plug-in named 'nope'"),
        (SMALL + "classify:\n- name: a\n  when: !stream\n", "single quotes"),
        (SMALL + 'classify:\n- name: a\n  when: "job" in labels\n', "single quotes"),
        (SMALL + "classify: [{name: a, when: stream}]", "does nothing"),
        (SMALL + "classify: [{name: a, when: model, lane: batch}]", "true or false"),
        (SMALL + "classify: [{name: 夜, when: stream, lane: batch}]", "HTTP header"),
        (SMALL + "classify: [{name: a, when: 'model.matches(\"(\")'}]", "regular expression"),
        (SMALL + "classify: [{name: a, when: '\"X-A\" in headers'}]", "write 'x-a'"),
        (SMALL.replace("    acc", "\tacc"), "4:1: YAML is indented with spaces"),
        (SMALL.replace("[gpu]", "[]"), "must not be empty"),
        (SMALL.replace("a:1]", "a:1, http://A:1/v1]"), "listed twice"),
        (SMALL.replace("http://a:1", "a:1"), "such as http://a:1"),
        (SMALL.replace("a:1", "a:99999"), "not a URL"),
        (with_pool_key("usd_per_endpoint_hour: 2,70"), "ambiguous"),
        (with_pool_key("usd_per_endpoint_hour: nan"), "expected a number"),
        (with_pool_key("max_concurrency: 1.000"), "ambiguous"),
        (with_pool_key("max_concurrency:"), "has no value"),
        (with_pool_key("models: a, b"), "in brackets"),
        (with_pool_key("chip: \u201ch100\u201d"), "curly quotes"),
        ("a: " + "[" * 500 + "]" * 500, "nested more than 32"),
        ("a: &a [*a]", "no anchor &a"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "once aliases are expanded",
        ),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_gets_its_cause(text, cause):
    assert cause in "\n".join(problems(text))


@pytest.mark.parametrize(
    "text",
    [
        SMALL.replace("//a", "//me:sk-secret@a"),
        SMALL + "tenants: {a: sk-secret}",
        SMALL + "tenants: {a: {key_env: sk-secret}}",
        SMALL + "tenants: {a: {key_sha256: sk-secret}}",
        SMALL + "tenants: {a: {key: sk-secret}}",
    ],
    ids=range(5),
)
def test_a_pasted_secret_is_not_repeated(text):
    assert "sk-secret" not in " ".join(problems(text))


def test_warns_of_what_is_valid_but_unlikely():
    text = SMALL.replace("lanes:", "  idle: {accelerator: x, endpoints: []}\nlanes:") + (
        "classify: [{name: a, when: stream, needs: fp4}]\ntenants: {a: {key_env: K}}"
    )
    found = policy_warnings(text, "p")
    assert [warning.line for warning in found] == [6, 9, 10]
    assert "'idle' is unused" in found[0].message
    assert policy_warnings(EXAMPLE, "p") == []


@given(
    st.integers(0, len(EXAMPLE)), st.integers(0, 30), st.text("[]{}:,-&*!|>'\"#\n \t1a", max_size=4)
)
def test_a_damaged_file_loads_or_names_a_line(start, length, inserted):
    text = EXAMPLE[:start] + inserted + EXAMPLE[start + length :]
    try:
        assert load_policy(text, "p").pools
    except PolicyError as error:
        assert all(1 <= problem.line <= text.count("\n") + 2 for problem in error.problems)
        assert error.problems


def test_the_published_schema_is_fresh_and_accepts_the_example():
    published = json.loads((ROOT / "docs/policy.schema.json").read_text())
    assert published == json_schema(), "write json_schema() to docs/policy.schema.json"
    for text in (EXAMPLE, SMALL):
        jsonschema.validate(yaml.safe_load(text), published)


def test_the_reference_names_every_key():
    reference = (ROOT / "docs/policy.md").read_text()
    keys = {key for section in schema.Section.__subclasses__() for key in section.model_fields}
    assert {key for key in keys if f"`{key}`" not in reference} == set()
