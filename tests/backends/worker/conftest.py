import functools

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny checkpoint by its name in `tiny_models`."""
    from backends.worker.tiny_models import save_tiny

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        save_tiny(name, path)
        return path

    return folder


@pytest.fixture(scope="session")
def load(tiny):
    """Loads a tiny checkpoint as a worker would, with small steps so that prompts are chunked."""
    from crossdock_backends.worker.loading import load_model
    from crossdock_backends.worker.settings import Settings

    def model(framework, name, **options):
        small = {"device": "cpu", "served_name": "tiny", "max_batch": 4, "step_tokens": 8}
        return load_model(Settings(framework, str(tiny(name)), **small | options))

    return model
