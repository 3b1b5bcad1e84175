from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.preview.endpoints import endpoints_under

LIVE = [EndpointStatus("gpu", "http://gpu", True, frozenset("m"), frozenset({"chat", "fp4"}))]


def test_a_feature_that_an_edit_no_longer_lists_goes_back_to_the_engines_default(make_policy):
    old = make_policy(pools={"gpu": {"features": ["chat", "fp4"]}})
    assert endpoints_under(make_policy(), old, LIVE)[0].features == {"chat"}


def test_an_added_endpoint_has_unknown_models_or_those_of_its_peers(make_policy):
    old, new = make_policy(), make_policy(pools={"gpu": {"endpoints": ["http://b"]}})
    assert endpoints_under(new, old, LIVE)[0].models is None
    assert endpoints_under(new, old, LIVE, like_peers=True)[0].models == {"m"}
