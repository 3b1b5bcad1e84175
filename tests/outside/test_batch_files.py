import json

import pytest

from support.real_engines import MODEL, llama_command, start_engine
from support.stack import job_file, policy, pool

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]


@pytest.fixture
def batch_files(public_data, tmp_path):
    if public_data:
        return sorted((public_data / "batch").glob("*.jsonl"))
    body = {"model": "another", "input": "Is the sea salty?", "max_output_tokens": 8}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body}
    files = {
        "chat": job_file(["Name a port."], max_tokens=8),
        "responses": json.dumps(line).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    return [tmp_path / name for name in files]


@pytest.mark.parametrize(
    ("lane", "serving"),
    [(["gpu", "tpu"], "gpu"), (["tpu"], "tpu")],
    ids=["responses-as-chat", "native-responses"],
)
async def test_each_file_completes_on_a_real_engine(stack, worker, batch_files, lane, serving):
    llama = await start_engine(stack, await llama_command("--threads", "1", "--n-predict", "200"))
    # In the mixed lane only the worker takes chat, so a line that reaches it was translated.
    features = ["-chat"] if "gpu" in lane else []
    pools = pool(worker, engine="crossdock"), pool(llama, engine="llamacpp", features=features)
    front = await stack.router(policy(*pools, batch={"pools": lane}))
    output = stack.folder / "results.jsonl"

    assert batch_files
    for file in batch_files:
        run = await front.cli("batch", "submit", file, "--model", MODEL, "--output", output)
        assert run.code == 0, run.err
        lines, results = (
            list(map(json.loads, it.read_bytes().splitlines())) for it in (file, output)
        )
        assert [
            (it["custom_id"], it["response"]["status_code"], it["crossdock"]["pool"])
            for it in results
        ] == [(line["custom_id"], 200, serving) for line in lines]
        tokens = sum(it["response"]["body"]["usage"]["total_tokens"] for it in results)
        print(f"{file.name}: {len(results)} lines, {tokens} tokens")
