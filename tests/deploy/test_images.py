"""Builds the router's image, and runs the others' steps and Compose's services as processes."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from crossdock_policies.policy.load import load_policy
from support import images
from support.buildah import Buildah
from support.real_engines import MODEL, start_engine
from support.stack import Front, Process, collect, job_file, policy, pool
from support.tools import tool
from support.waiting import free_port, until

COMPOSE = images.ROOT / "deploy" / "compose"


async def compose(*files, key="the-key"):
    command = [await tool("docker-compose"), *(f"--file={COMPOSE / name}" for name in files)]
    variables = os.environ | {"CROSSDOCK_API_KEY": key, "MODEL": ""}
    return subprocess.run(
        [*command, "config", "--format=json"], env=variables, capture_output=True, text=True
    )


async def services(*files):
    made = await compose(*files)
    assert made.returncode == 0, made.stderr
    return json.loads(made.stdout)["services"]


async def test_the_compose_files_are_valid_and_publish_only_the_router():
    found = await services("compose.yaml", "gpu.yaml")
    published = {
        (n, p["host_ip"]) for n, service in found.items() for p in service.get("ports", ())
    }
    assert published == {("router", "127.0.0.1")}
    targets = {name: found[name]["build"]["target"] for name in ("router", "chat", "bulk")}
    assert targets == {"router": "router", "chat": "worker-cuda", "bulk": "worker-cpu"}
    assert {images.setting(target, "USER") for target in targets.values()} == {"10001"}
    rules = load_policy((COMPOSE / "policy" / "policy.yaml").read_text(), "policy.yaml")
    for name, entry in rules.pools.items():
        assert list(entry.endpoints) == [f"http://{name}:{images.setting(targets[name], 'EXPOSE')}"]
    assert "choose the admin key" in (await compose("compose.yaml", key="")).stderr


def launch(image, arguments=None):
    """The image's command and environment."""
    program, *words = images.command(image.target, arguments)
    program = shutil.which(program, path=image.environment["PATH"])
    assert program.startswith(str(image.root))
    # The weights are those already cached here, not a new download for each image.
    weights = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))}
    return [program, *words], image.environment | weights


async def start_worker(stack, image, arguments):
    command, environment = launch(image, [*arguments, "--http=127.0.0.1:{port}", "--threads=1"])
    return (await start_engine(stack, command, patience=240, **environment)).url


@pytest.mark.full
@pytest.mark.timeout(1200)
async def test_the_compose_services_answer_chat_and_run_a_job(stack):
    found = await services("compose.yaml")
    router, worker = (images.Image(t, stack.path(t)).build() for t in ("router", "worker-cpu"))
    text = (COMPOSE / "policy" / "policy.yaml").read_text()
    for name in ("chat", "bulk"):
        url = await start_worker(stack, worker, found[name]["command"])
        text = text.replace(f"http://{name}:8000", url)
    path = Path(router.environment["CROSSDOCK_POLICY"])
    path.parent.mkdir(parents=True)
    path.write_text(text)
    redis = await stack.redis(*found["redis"]["command"][1:])
    grpc, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    here = {"CROSSDOCK_REDIS": redis.url, "CROSSDOCK_GRPC": grpc, "CROSSDOCK_HTTP": http}
    command, environment = launch(router)
    environment |= found["router"]["environment"] | here
    child = Process(command, stack.path("log"), **environment)
    child.spawn()
    stack.cleanup.callback(child.kill)
    front = Front(stack, path, grpc, http)
    await until(front.is_ready, 60)

    client = front.client_for("the-key")
    reply = await client.generate("Name a port.", model=MODEL, max_tokens=4)
    assert reply.text and (reply.route.pool, reply.route.device) == ("chat", "cpu")
    job = await client.submit_job(job_file(["a"], model=MODEL, max_tokens=4), eval=True)
    assert (await client.wait_for_job(job.id, timeout=120)).completed == 1
    assert (await collect(client.results(job.id)))[0]["crossdock"]["pool"] == "bulk"
    assert list(router.root.glob("data/state/crossdock/blobs/jobs/*/results/*"))


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("target", ["worker-cuda", "worker-tpu"])
async def test_an_accelerator_image_installs_and_serves_from_a_cpu(stack, target):
    image = images.Image(target, stack.path(target)).build()
    if target == "worker-tpu":
        # Once loaded, it would ask the cloud's metadata address for its chips.
        image.run("pip show libtpu && pip uninstall --yes libtpu")
    url = await start_worker(stack, image, ["--model", MODEL, "--device=cpu"])
    body = {"model": MODEL, "prompt": "One, two, three,", "max_tokens": 1, "temperature": 0}
    async with stack.session.post(f"{url}/v1/completions", json=body) as answer:
        assert (await answer.json())["choices"][0]["text"] == " four"


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("buildah") and shutil.which("debootstrap")),
    reason="Needs root, buildah and debootstrap.",
)
async def test_the_routers_image_builds_and_serves_as_its_own_user(stack, engine):
    buildah = Buildah(stack.path("buildah"))
    container = buildah.build("router")
    stack.cleanup.callback(shutil.rmtree, buildah.folder)
    config = json.loads(buildah("inspect", container))["OCIv1"]["config"]
    path = stack.path("policy") / "policy.yaml"
    path.parent.mkdir()
    path.write_text(json.dumps(policy(pool(engine))))
    redis = await stack.redis()
    grpc, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    buildah("copy", container, path, "/etc/crossdock/policy.yaml")
    flags = [f"--redis={redis.url}", f"--grpc={grpc}", f"--http={http}"]
    words = [*config["Entrypoint"], *config["Cmd"], *flags]
    child = Process(buildah.command(container, words), stack.path("log"))
    child.spawn()
    stack.cleanup.push_async_callback(child.stop, signal.SIGTERM)
    front = Front(stack, path, grpc, http)
    await until(front.is_ready, 60)

    client = front.client_for(None)
    assert (await client.generate("Name a port.", model="parrot", max_tokens=4)).text
    job = await client.submit_job(job_file(["a"]), eval=True)
    assert (await client.wait_for_job(job.id, timeout=60)).completed == 1
    root = Path(buildah("mount", container))
    results = root.glob("data/state/crossdock/blobs/jobs/*/results/*")
    assert {result.stat().st_uid for result in results} == {10001}
