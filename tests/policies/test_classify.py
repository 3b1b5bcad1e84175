import random

import pytest

from crossdock_policies.classify import Classifier
from crossdock_policies.facts import Facts

RULES = [
    {"name": "needs fp4", "when": 'model == "big"', "needs": ["fp4"]},
    {"name": "evals", "when": 'labels.job == "eval"', "lane": "batch", "eval": True},
    {"name": "vip", "when": 'headers["x-team"] == "vip"', "lane": "interactive"},
    {"name": "long", "when": "max_tokens > 1000", "lane": "batch"},
]


@pytest.fixture
def classify(make_policy, tenants):
    classifier = Classifier(make_policy(classify=RULES, tenants=tenants(slow={"lane": "batch"})))
    return lambda model="m", **facts: classifier.classify(Facts(model=model, **facts))


@pytest.mark.parametrize(
    ("facts", "lane", "rule"),
    [
        ({"job": True, "headers": {"x-team": "vip"}}, "batch", "job"),
        ({"tenant": "slow", "headers": {"x-team": "vip"}}, "interactive", "vip"),
        ({"labels": {"job": "eval"}, "headers": {"x-team": "vip"}}, "batch", "evals"),
        ({"tenant": "slow", "lane_hint": "interactive"}, "batch", "tenant"),
        ({"lane_hint": "interactive", "scoring": True}, "interactive", "hint"),
        ({"headers": {"x-irid": "1"}}, "batch", "signal:eval"),
        ({"service_tier": "flex"}, "batch", "signal:flex"),
        ({"background": True}, "batch", "signal:background"),
        ({"deadline_seconds": 900}, "batch", "signal:deadline"),
        ({"deadline_seconds": 899}, "interactive", "default"),
        ({"max_tokens": 10**30}, "batch", "long"),
        ({"labels": {"job": "\ud800"}}, "interactive", "default"),
    ],
)
def test_the_first_source_that_answers_decides_the_lane(classify, facts, lane, rule):
    decision = classify(**facts)
    assert (decision.lane, decision.rule) == (lane, rule)


def test_being_an_eval_is_decided_apart_from_the_lane(classify):
    assert classify(lane_hint="interactive", eval_hint=True).eval
    assert classify(job=True, labels={"job": "eval"}).eval
    assert not classify(lane_hint="batch").eval


def test_a_rule_with_no_lane_adds_its_needs_and_lets_later_rules_decide(classify):
    decision = classify("big", max_tokens=2000)
    assert (decision.rule, decision.needs) == ("long", {"fp4"})


@pytest.mark.parametrize("signals", [{"eval": False}, False])
def test_signals_can_be_switched_off(make_policy, signals):
    decision = Classifier(make_policy(signals=signals)).classify(Facts(model="m", scoring=True))
    assert (decision.lane, decision.eval) == ("interactive", True)


def test_names_the_headers_that_rules_read(make_policy):
    classifier = Classifier(make_policy(classify=RULES))
    assert classifier.header_names == {"x-team"}


@pytest.mark.parametrize(
    ("when", "names"),
    [
        ('has(headers.a) // not headers.b\n || """c""" in headers', {"a", "c"}),
        ('model == "headers.a"', set()),
        ("r'\\d' == model || headers [ '\\x61' ] == 'it\\'s headers.b'", {"a"}),
        ('"x-" + "a" in headers || headers.size() > 1', set()),
        ('headers.exists(name, headers[name] == headers["a"])', {"a"}),
    ],
)
def test_headers_are_found_by_syntax_and_not_by_spelling(make_policy, when, names):
    classifier = Classifier(make_policy(classify=[{"name": "r", "when": when, "lane": "batch"}]))
    assert classifier.header_names == names


@pytest.mark.parametrize(
    "when",
    [
        "prompt_tokens > 2 && max_tokens == 3 || deadline_seconds <= 1",
        "prompt_tokens * 2 > 4 || 1 + max_tokens > 3",
        "prompt_tokens > 1 + 2 || deadline_seconds != 2",
        '"a" in labels && labels.b == "1"',
        'has(headers.a) ? labels["ab"] == "2" : stream',
        '"a" + "b" in labels',
        'labels.exists(key, labels[key] == "2") && headers.size() > 1',
        "labels[model] == tenant",
        "3 < prompt_tokens || max_tokens > -1 && deadline_seconds > max_tokens",
        '{model: labels.a, "z": tenant}["a"] in [headers.b, string(prompt_tokens)]',
        '["1"].exists(model, .model == "a" && model == labels.a)',
        'labels.a.matches(tenant) || """1""" == headers["ba".substring(1)]',
        "stream // it's a comment\n || labels.a == \"1\" || model == 'a'",
    ],
)
def test_evaluating_all_rules_at_once_never_changes_an_answer(make_policy, when):
    fails = {"name": "fails", "when": "labels.absent == 'x'", "lane": "batch"}
    rules = [fails, {"name": "r", "when": when, "lane": "batch"}]
    classifier = Classifier(make_policy(classify=rules))
    rng = random.Random(when)

    def pairs():
        return {key: rng.choice("12") for key in rng.sample(["a", "b", "ab"], rng.randrange(4))}

    for _ in range(400):
        facts = Facts(
            model=rng.choice("ab"),
            tenant=rng.choice("12"),
            labels=pairs(),
            headers=pairs(),
            stream=rng.random() < 0.5,
            prompt_tokens=rng.randrange(6),
            max_tokens=rng.choice([None, *range(6)]),
            deadline_seconds=rng.choice([None, 0.5, 1.0, 1.5, 2.0, 2.5]),
        )
        assert (classifier.classify(facts).rule == "r") == (classifier.outcomes(facts)[1] is True)
