import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from backends.worker.host_picker import HostPicker
from crossdock_backends.worker.runner import IDLE_ROW, Picked, Picks
from crossdock_backends.worker.torch_backend.picking import Needs, Picker
from crossdock_backends.worker.torch_backend.transfer import download, upload

ROWS = 12
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def picks_of(masks=None, alternatives=None, **columns):
    table = [np.resize(value, ROWS) for value in IDLE_ROW._replace(**columns)]
    return Picks(np.array(table, np.float32), masks, alternatives)


def on_device(picker, logits, picks):
    device = picker.last.device
    masks = None if picks.masks is None else upload(picks.masks, device)
    inputs = upload(logits, device), upload(picks.table, device), masks
    return picker.pick(*inputs, Needs.of(picks, logits.shape[1]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("vocabulary", [257, 640])
@pytest.mark.parametrize("top_p", [[1], [1, 0.9, 0.3, 1e-9]])
def test_every_setting_follows_the_plain_rule(device, vocabulary, top_p):
    chance = np.random.default_rng(0)
    picker, plain = Picker(ROWS, vocabulary, torch.device(device)), HostPicker()
    for seat in range(1, ROWS):
        offsets = chance.normal(size=vocabulary).astype(np.float32)
        state = offsets, chance.integers(3, size=vocabulary, dtype=np.int8)
        picker.take_seat(seat, *state)
        plain.take_seat(seat, *state)
    logits = 3 * chance.normal(size=(ROWS, vocabulary)).astype(np.float32)
    for step in range(40):  # The same logits again, so that penalties decide.
        masks = chance.integers(-(2**31), 2**31, (ROWS, -(-vocabulary // 32)), np.int32)
        picks = picks_of(
            masks if step % 2 else None,
            [None, 0, 5][step % 3],
            temperature=chance.choice([0, 0.01, 0.7, 2], ROWS),
            top_k=chance.choice([0, 1, 7, 50, 9999 if step % 5 else 0], ROWS),
            top_p=chance.choice(top_p, ROWS),
            draw=chance.random(ROWS),
            seat=range(ROWS),
            frequency_penalty=[0, *chance.random(ROWS - 1)],
            presence_penalty=[0, *chance.random(ROWS - 1)],
            repetition_penalty=[1, *chance.choice([1, 0.8, 1.5], ROWS - 1)],
            min_p=chance.choice([0, 0.05, 1], ROWS),
            given=[5 if step % 4 else -1] + [-1] * (ROWS - 1),
        )
        found = Picked(*download(on_device(picker, logits, picks))())
        expected = plain.pick(logits, picks)
        for own, wanted in zip(found, expected, strict=True):
            if wanted is not None and wanted.size:
                np.testing.assert_allclose(own, wanted, atol=1e-5)


def test_the_extreme_draws_pick_possible_tokens_and_overflow_is_marked():
    logits = np.full((ROWS, 640), -np.inf, np.float32)
    logits[:, [200, 201, 500]] = 0.1, 0.7, 0.3
    logits[2, 9], logits[3, 9] = np.nan, np.inf
    picks = picks_of(temperature=1, draw=[0, 1 - 2**-24])
    [tokens] = on_device(Picker(ROWS, 640, torch.device("cpu")), logits, picks)
    assert tokens.tolist()[:5] == [200, 500, -1, -1, 200]


@pytest.mark.parametrize(
    ("options", "costs"),
    [
        ({}, set()),
        ({"temperature": 1}, {"exp_"}),
        ({"temperature": 1, "top_p": 0.5}, {"exp_", "sort"}),
        ({"temperature": 1, "top_k": 5}, {"exp_", "topk"}),
        ({"alternatives": 0, "seat": 1}, {"_log_softmax"}),
    ],
)
def test_a_step_pays_only_for_what_it_asks_and_reads_no_value(options, costs):
    used = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            used.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    picker = Picker(ROWS, 640, torch.device("meta"))  # Its tensors have no values to read.
    with Watch():
        on_device(picker, np.zeros((ROWS, 640), np.float32), picks_of(**options))
    assert used & {"exp_", "sort", "topk", "_log_softmax"} == costs
