from hypothesis import given
from hypothesis import strategies as st

from crossdock_policies.fleet.shares import split_slots

DEMANDS = st.dictionaries(
    st.sampled_from("abcde"), st.tuples(st.integers(0, 40), st.integers(0, 200)), min_size=1
)


@given(st.integers(0, 128), DEMANDS)
def test_replicas_agree_on_a_split_of_every_slot_with_chat_first(capacity, demands):
    shares = split_slots(capacity, demands, "salt")
    assert sum(shares.values()) == capacity
    assert shares == split_slots(capacity, dict(reversed(demands.items())), "salt")
    if any(shares[name] < chat for name, (chat, _) in demands.items()):
        assert all(shares[name] <= chat for name, (chat, _) in demands.items())


def test_batch_demand_gets_what_chat_and_its_headroom_leave():
    demands = {"chat": (10, 0), "batch": (0, 500), "idle": (0, 0)}
    assert split_slots(64, demands, "") == {"chat": 16, "batch": 48, "idle": 0}


def test_odd_slots_fall_to_different_replicas_on_different_endpoints():
    splits = (split_slots(1, {"a": (0, 0), "b": (0, 0)}, f"http://e{n}") for n in range(20))
    assert {split["a"] for split in splits} == {0, 1}
