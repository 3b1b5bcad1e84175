import os
import shutil
import socket
import subprocess
import sys

import pytest

from crossdock_backends.worker.download import fetch_model
from crossdock_backends.worker.errors import WorkerError


def fetch_without_hub(name: str) -> subprocess.CompletedProcess:
    script = (
        "import sys; from crossdock_backends.worker.download import fetch_model;"
        f"print(fetch_model({name!r}), {{'torch', 'jax', 'transformers'}} & set(sys.modules))"
    )
    with socket.socket() as deaf:  # Bound but not listening, so it refuses every connection.
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)


def test_a_cached_model_needs_neither_the_hub_nor_a_framework():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    folder = fetch_model(name)
    assert fetch_without_hub(name).stdout == f"{folder} set()\n"


def test_a_cache_that_lacks_the_pooling_files_is_completed(tiny, tmp_path, monkeypatch):
    whole = tiny("bert")
    partial = shutil.copytree(whole, tmp_path / "m", ignore=shutil.ignore_patterns("*_Pooling"))

    def snapshot(name, allow_patterns, local_files_only=False):
        return partial if local_files_only else whole

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    assert fetch_model("crossdock/embedder") == whole


def test_an_unreachable_hub_is_explained():
    assert "could not be downloaded" in fetch_without_hub("crossdock/uncached").stderr


def test_a_mistyped_folder_is_explained(tmp_path):
    with pytest.raises(WorkerError, match="neither a folder nor a model"):
        fetch_model(str(tmp_path / "absent"))


@pytest.mark.parametrize("pattern", ["config.json", "model-00002*"])
def test_a_missing_file_is_named(tiny, tmp_path, pattern):
    folder = shutil.copytree(tiny("mistral-window"), tmp_path / "model")
    [lost] = folder.glob(pattern)
    lost.unlink()
    with pytest.raises(WorkerError, match=f"has no {lost.name}"):
        fetch_model(str(folder))
