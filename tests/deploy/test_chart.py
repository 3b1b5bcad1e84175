import base64
import json
import re
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from crossdock_policies.policy.load import load_policy
from crossdock_policies.policy.oversights import oversights
from crossdock_router.cli.serve import serve
from crossdock_router.cli.worker import worker
from crossdock_router.settings import Address
from support import images
from support.stack import job_file
from support.tools import tool
from support.waiting import until

CHART = images.ROOT / "deploy" / "helm" / "crossdock"
LEAST = {"model": "org/model", "blobs": "gs://bucket/x", "existingSecret": "keys"}
VLLM = {"engine": "vllm", "image": "vllm/vllm-tpu:1", "chips": 4, "args": ["--max-model-len=99"]}
READY = LEAST | yaml.safe_load((CHART / "values-vllm.yaml").read_text())
# The engines' default image has the chart's own version.
RELEASED = json.loads(
    Path(__file__)
    .with_name("released_engines.json")
    .read_text()
    .replace(":0.1.0", ":" + yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"])
)
MOST = {
    "model": "org/model",
    "blobs": "s3://bucket",
    "secrets": {"CROSSDOCK_REDIS": "rediss://:p#ss: {@redis", "ADMIN_KEY": "123"},
    "images": {"prefix": "team/", "tag": "7", "pullSecrets": [{"name": "pull"}]},
    "router": {"tlsSecret": "cert", "env": [{"name": "AWS_REGION", "value": "eu-west-1"}]},
    "pools": {
        "gpu": {"replicas": 0, "cacheClaim": "weights", "policy": {"usd_per_endpoint_hour": 6.5}},
        "tpu": VLLM,
        "embed": {"accelerator": "cpu", "model": "org/embedder", "args": ["--framework=jax"]},
    },
    "policy": {
        "pools": {"hosted": {"accelerator": "api", "endpoints": ["https://api.test/v1"]}},
        "classify": [{"name": "no", "when": '"a" in labels && !stream', "lane": "batch"}],
        "tenants": {"web": {"key_env": "WEB_KEY", "tokens_per_month": 5_000_000_000}},
    },
    "networkPolicy": {"scrapers": [{"namespaceSelector": {"matchLabels": {"role": "metrics"}}}]},
}
KEDA = {"pools": {"tpu": {"autoscale": {"by": "keda"}}}}
GUIDE = (images.ROOT / "docs" / "kubernetes.md").read_text()


async def helm(values, *words, chart=CHART):
    command = [await tool("helm", "kubernetes-helm"), *words, chart, "-n", "ml", "--values", "-"]
    return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)


async def render(values, *flags, chart=CHART):
    made = await helm(values, "template", "cd", *flags, chart=chart)
    assert made.returncode == 0, made.stderr
    found = [thing for thing in yaml.safe_load_all(made.stdout) if thing]
    return {(thing["kind"], thing["metadata"]["name"]): thing for thing in found}


def policy_of(objects):
    return load_policy(objects["ConfigMap", "cd-policy"]["data"]["policy.yaml"], "policy.yaml")


def pod_of(objects, name):
    pod = objects["Deployment", name]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def grants_of(objects):
    rules = objects["Role", "cd-router"]["rules"]
    return {name: (r["verbs"], r.get("resourceNames")) for r in rules for name in r["resources"]}


def shutdown_of(objects, name):
    """A vLLM pod's grace period, preStop sleep and --shutdown-timeout, in seconds."""
    pod, engine = pod_of(objects, name)
    flags = dict(word.split("=") for word in engine["args"] if "=" in word)
    sleep = int(engine["lifecycle"]["preStop"]["exec"]["command"][1])
    return pod["terminationGracePeriodSeconds"], sleep, int(flags.get("--shutdown-timeout", 0))


def parsed(cli, target, container):
    """The options that the image's command gets, as the real command line reads them."""
    words = images.command(target, container["args"])
    assert words[:2] == ["crossdock", cli.name]
    return cli.make_context(cli.name, words[2:]).params


@pytest.mark.parametrize("values", [LEAST, MOST, READY], ids=["least", "most", "vllm"])
async def test_it_passes_lint_and_kubernetes_schemas(values):
    linted = await helm(values, "lint", "--strict")
    assert linted.returncode == 0, linted.stdout
    objects = await render(values)
    for thing in objects.values():
        kubernetes_validate.validate(thing, kubernetes_validate.utils.latest_version(), True)
    pods = [o["spec"]["template"]["metadata"] for (k, _), o in objects.items() if k == "Deployment"]
    for kind, field in [("PodDisruptionBudget", "selector"), ("NetworkPolicy", "podSelector")]:
        chosen = [o["spec"][field]["matchLabels"] for (k, _), o in objects.items() if k == kind]
        assert sorted(map(str, chosen)) == sorted(str(pod["labels"]) for pod in pods)


async def test_the_policy_names_each_pools_service_and_keeps_what_the_values_say():
    objects = await render(MOST)
    policy = policy_of(objects)
    for name in ("gpu", "tpu", "embed"):
        assert list(policy.pools[name].endpoints) == [f"k8s+http://cd-pool-{name}.ml:8000"]
        assert objects["Service", f"cd-pool-{name}"]["spec"]["clusterIP"] == "None"
    assert list(policy.pools["embed"].models) == ["org/embedder"]
    assert (policy.pools["gpu"].usd_per_endpoint_hour, policy.pools["hosted"].engine) == (
        6.5,
        "openai",
    )
    assert policy.classify[0].when == MOST["policy"]["classify"][0]["when"]
    assert policy.tenants["web"].tokens_per_month == 5_000_000_000
    stored = objects["Secret", "cd"]["data"]
    assert {k: base64.b64decode(v).decode() for k, v in stored.items()} == MOST["secrets"]
    assert objects["Deployment", "cd-pool-gpu"]["spec"]["replicas"] == 0


async def test_each_container_gets_a_command_that_its_image_accepts(monkeypatch):
    monkeypatch.setenv("CROSSDOCK_POLICY", "policy.yaml")
    objects = await render(MOST | {"pools": MOST["pools"] | {"tpu": {}}})
    pod, router = pod_of(objects, "cd-router")
    options = parsed(serve, "router", router)
    assert router["image"] == "team/crossdock-router:7"
    assert pod["terminationGracePeriodSeconds"] > options["drain_delay"] + options["drain_timeout"]
    assert options["tls_cert"] and router["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    for pool, target, framework, device, limits in [
        ("gpu", "worker-cuda", "torch", "cuda", {"nvidia.com/gpu": 1}),
        ("tpu", "worker-tpu", "jax", "tpu", {"google.com/tpu": 1}),
        ("embed", "worker-cpu", "jax", "cpu", None),
    ]:
        pod, engine = pod_of(objects, f"cd-pool-{pool}")
        options = parsed(worker, target, engine)
        assert engine["image"] == f"team/crossdock-{target}:7"
        assert (options["framework"], options["device"]) == (framework, device)
        assert engine["resources"].get("limits") == limits
        assert options["http"].port == engine["ports"][0]["containerPort"]
        assert options["max_batch"] == policy_of(objects).pools[pool].max_concurrency
        assert pod["securityContext"]["runAsUser"] == int(images.setting(target, "USER")) != 0


async def test_vllm_gets_its_chips_and_the_priority_that_the_policy_sends():
    objects = await render(MOST)
    pod, engine = pod_of(objects, "cd-pool-tpu")
    assert {"--tensor-parallel-size=4", "--scheduling-policy=priority"} < set(engine["args"])
    assert engine["resources"]["limits"] == {"google.com/tpu": 4}
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-accelerator"] == "tpu-v6e-slice"
    assert policy_of(objects).pools["tpu"].priority == "low_first"


async def test_vllm_spreads_over_both_devices_of_each_tpu7x_chip():
    chip = {"nodeSelector": {"cloud.google.com/gke-tpu-accelerator": "tpu7x"}}
    _, engine = pod_of(await render(MOST | {"pools": {"tpu": VLLM | chip}}), "cd-pool-tpu")
    assert "--tensor-parallel-size=8" in engine["args"]
    assert engine["resources"]["limits"] == {"google.com/tpu": 4}


@pytest.mark.parametrize(("name", "image"), [("gpu", "vllm-openai"), ("tpu", "vllm-tpu")])
async def test_the_ready_values_give_vllm_time_to_start_and_to_finish(name, image):
    objects = await render(READY)
    _, engine = pod_of(objects, f"cd-pool-{name}")
    assert engine["image"].startswith(f"vllm/{image}:v")
    flags = dict(word.split("=") for word in engine["args"] if "=" in word)
    grace, sleep, timeout = shutdown_of(objects, f"cd-pool-{name}")
    assert 0 < timeout < grace - sleep
    assert (flags["--tool-call-parser"], flags["--reasoning-parser"]) == ("hermes", "qwen3")
    assert {"--enable-auto-tool-choice", "--enable-prompt-tokens-details"} <= set(engine["args"])
    probe = engine["startupProbe"]
    allowed = probe["periodSeconds"] * probe["failureThreshold"]
    variables = {variable["name"]: variable.get("value") for variable in engine["env"]}
    assert int(variables["VLLM_ENGINE_READY_TIMEOUT_S"]) >= allowed > 600
    assert objects["Deployment", f"cd-pool-{name}"]["spec"]["progressDeadlineSeconds"] > allowed
    assert policy_of(objects).pools["tpu"].start_time == 600


async def test_only_the_ready_values_turn_on_the_token_api_since_other_images_may_lack_it():
    ready, own = await render(READY), await render(MOST)
    for name in ("cd-pool-gpu", "cd-pool-tpu"):
        assert "--enable-scale-out" in pod_of(ready, name)[1]["args"]
    assert "--enable-scale-out" not in pod_of(own, "cd-pool-tpu")[1]["args"]


@pytest.mark.parametrize("case", RELEASED)
async def test_values_for_the_first_release_give_the_engines_that_it_gave(case):
    then, objects = RELEASED[case], await render(RELEASED[case]["values"])
    pools = yaml.safe_load(objects["ConfigMap", "cd-policy"]["data"]["policy.yaml"])["pools"]
    del pools["tpu"]["scale"]
    for name, pool in then["pools"].items():
        assert pools.pop(name) == pool | {"endpoints": [f"k8s+http://cd-pool-{name}.ml:8000"]}
    assert not pools
    for name, spec in then["deployments"].items():
        # Only the storage request and the length of the preStop sleep have changed since.
        _, engine = pod_of(objects, name)
        engine["resources"]["requests"].pop("ephemeral-storage", None)
        if "lifecycle" in engine:
            engine["lifecycle"]["preStop"]["exec"]["command"][1] = "90"
        assert objects["Deployment", name]["spec"].items() >= spec.items()


async def test_reused_values_need_none_of_the_newer_defaults(tmp_path):
    """`helm upgrade --reuse-values` puts the installed release's defaults in place of ours."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    for key in ("cacheSize", "quota", "spot"):
        del defaults["poolDefaults"][key]
    del defaults["poolDefaults"]["autoscale"]["by"]
    defaults["keda"]["verifyTls"] = True
    (chart / "values.yaml").write_text(yaml.safe_dump(defaults))
    reused, fresh = await render(READY, chart=chart), await render(READY)
    assert reused.keys() == fresh.keys() and policy_of(reused) == policy_of(fresh)


async def test_the_routers_may_scale_only_the_autoscaled_pool_and_helm_leaves_its_replicas():
    objects = await render(LEAST)
    scale = policy_of(objects).pools["tpu"].scale
    assert (scale.deployment, scale.min, scale.max) == ("cd-pool-tpu", 0, 8)
    assert "replicas" not in objects["Deployment", "cd-pool-tpu"]["spec"]
    assert grants_of(objects) == {
        "endpointslices": (["list", "watch"], None),
        "deployments": (["list", "watch"], ["cd-pool-tpu"]),
        "deployments/scale": (["patch"], ["cd-pool-tpu"]),
        "pods": (["list", "watch", "patch"], None),
    }
    for name in ("cd-router", "cd-pool-gpu", "cd-pool-tpu"):
        assert pod_of(objects, name)[0]["automountServiceAccountToken"] == (name == "cd-router")


@pytest.mark.parametrize("autoscale", [{"by": "keda"}, {"enabled": False}])
async def test_routers_that_scale_nothing_may_only_read_endpoints(autoscale):
    objects = await render(LEAST | {"pools": {"tpu": {"autoscale": autoscale}}})
    assert policy_of(objects).pools["tpu"].scale is None
    assert list(grants_of(objects)) == ["endpointslices"]


async def test_a_scale_written_in_the_policy_gets_its_rights_in_this_namespace_only():
    def own(name, host):
        scale = {"deployment": name, "max": 2}
        return {"accelerator": "gpu", "endpoints": [f"k8s+http://{host}:8000"], "scale": scale}

    pools = {"a": own("a", "a"), "b": own("b", "b.ml.svc"), "c": own("c", "c.elsewhere")}
    pools["gpu"] = {"scale": {"deployment": "cd-pool-gpu", "max": 2}}
    objects = await render(LEAST | KEDA | {"policy": {"pools": pools}})
    assert grants_of(objects)["deployments/scale"] == (["patch"], ["a", "b", "cd-pool-gpu"])
    assert "replicas" not in objects["Deployment", "cd-pool-gpu"]["spec"]


@pytest.mark.parametrize("timeout", [0, 5, 600])
@pytest.mark.parametrize(
    ("spot", "label", "value", "notice"),
    [
        ("gke", "cloud.google.com/gke-spot", "true", 15),
        ("eks", "eks.amazonaws.com/capacityType", "SPOT", 120),
        ("karpenter", "karpenter.sh/capacity-type", "spot", 120),
    ],
)
async def test_a_spot_pod_stops_within_its_nodes_notice(spot, label, value, notice, timeout):
    defaults = {"spot": spot, "shutdownSeconds": timeout}
    objects = await render(LEAST | {"poolDefaults": defaults, "pools": {"tpu": VLLM}})
    for name in ("cd-pool-gpu", "cd-pool-tpu"):
        pod, _ = pod_of(objects, name)
        assert pod["nodeSelector"][label] == value
        assert (label, value) in [(each["key"], each.get("value")) for each in pod["tolerations"]]
        assert pod["terminationGracePeriodSeconds"] <= notice
    grace, sleep, given = shutdown_of(objects, "cd-pool-tpu")
    assert sleep > 1 and sleep + given < grace
    assert bool(given) == bool(timeout) and given <= timeout


async def test_vllm_without_a_shutdown_timeout_gets_a_minute_before_sigterm():
    grace, sleep, timeout = shutdown_of(await render(MOST), "cd-pool-tpu")
    assert not timeout and 60 < sleep < grace


async def test_pods_request_the_disk_that_they_write_to():
    own = {"accelerator": "cpu", "resources": {"requests": {"ephemeral-storage": "1Gi"}}}
    objects = await render(MOST | {"pools": MOST["pools"] | {"embed": own}})
    sizes = {"router": "10Gi", "pool-tpu": "30Gi", "pool-embed": "1Gi", "pool-gpu": None}
    for name, size in sizes.items():
        requests = pod_of(objects, f"cd-{name}")[1]["resources"]["requests"]
        assert requests.get("ephemeral-storage") == size


async def test_the_guides_examples_give_what_it_says():
    prices, own, quota = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL))
    ready = f"--values={CHART / 'values-vllm.yaml'}"
    assert policy_of(await render(LEAST | prices, ready)).pools["tpu"].chip == "tpu7x"
    assert policy_of(await render(LEAST | {"policy": own})).pools["qwen"].scale.max == 4
    policy = policy_of(await render(LEAST | quota, ready))
    assert policy.quotas == {"h100": 2}
    assert all(policy.pools[n].quota and policy.pools[n].scale for n in ("small", "large"))
    for spot, cell in [("", "unset"), ("gke", "`gke`"), ("karpenter", "`karpenter`")]:
        objects = await render(LEAST | {"pools": {"tpu": {"spot": spot}}}, ready)
        assert (
            "{} | {} s | {} s | {} s |".format(cell, *shutdown_of(objects, "cd-pool-tpu")) in GUIDE
        )


async def test_the_spot_guide_gives_reserved_gpus_spot_tpus_and_a_fallback():
    guide = (CHART.parents[2] / "docs/spot.md").read_text()
    values = yaml.safe_load(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    policy = policy_of(await render(LEAST | values, f"--values={CHART / 'values-vllm.yaml'}"))
    billing = {name: pool.billing for name, pool in policy.pools.items()}
    assert billing == {"gpu": "reserved", "tpu": "on_demand", "tpu-spot": "spot"}
    assert policy.pools["tpu-spot"].scale.max == 8 and not list(oversights(policy))


async def test_keda_reads_zero_until_a_job_needs_the_pool(stack, engine):
    objects = await render(LEAST | KEDA | {"policy": {"tenants": None}})
    scaled = objects["ScaledObject", "cd-pool-tpu"]["spec"]
    assert scaled["minReplicaCount"] == 0
    assert "replicas" not in objects["Deployment", scaled["scaleTargetRef"]["name"]]["spec"]
    trigger = scaled["triggers"][0]["metadata"]
    rules = yaml.safe_load(objects["ConfigMap", "cd-policy"]["data"]["policy.yaml"])
    rules["pools"]["gpu"]["endpoints"], rules["pools"]["tpu"]["endpoints"] = [engine.url], []
    front = await stack.router(rules, monitor=Address("127.0.0.1", 0))
    url = trigger["url"].replace("cd-monitor.ml.svc:9090", str(front.router.monitor_address))
    assert "type" not in objects["Service", "cd-monitor"]["spec"]

    async def wants(count):
        async def does():
            answer = await (await stack.session.get(url)).json()
            return answer.get(trigger["valueLocation"]) == count

        await until(does)

    await wants(0)
    job = await front.client.submit_job(job_file(["a"], model="org/model"), eval=True)
    await wants(1)
    await front.client.cancel_job(job.id)
    await wants(1)  # a pod that is starting is not given up
    rules["pools"]["tpu"]["endpoints"] = [(await stack.engine()).url]
    await front.apply(rules)
    await wants(0)


async def test_a_pool_can_be_left_out():
    lanes = {"batch": {"pools": ["gpu"], "backfill": []}}
    objects = await render(LEAST | {"pools": {"tpu": None}, "policy": {"lanes": lanes}})
    assert list(policy_of(objects).pools) == ["gpu"]
    assert not [name for _, name in objects if "tpu" in name]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": ""}, "Set model"),
        ({"blobs": ""}, "Set blobs"),
        ({"blobs": "/a/folder"}, "blobs"),
        ({"existingSecret": ""}, "CROSSDOCK_REDIS"),
        ({"secrets": {"A": "b"}}, "not both"),
        ({"pools": {"gpu": {"chips": 2}}}, "pools.gpu.chips"),
        ({"pools": {"gpu": {"engine": "vllm"}}}, "pools.gpu.image"),
        ({"pools": {"gpu": {"replica": 2}}}, "replica"),
        ({"pools": {"tpu": {"quota": "v6e"}}}, "policy.quotas"),
        ({"pools": {"tpu": {"spot": True}}}, "spot"),
        ({"pools": {"tpu": {"autoscale": {"by": "hpa"}}}}, "keda"),
        ({"pools": {"tpu": {"autoscale": {"min": 9}}}}, "pools.tpu.autoscale"),
        ({"pools": {"My_Pool": {"accelerator": "gpu"}}}, "My_Pool"),
        ({"pools": {"tpu": None}}, "policy.lanes.batch"),
        ({"policy": {"lanes": {"batch": {"canary": {"pool": "new"}}}}}, "the pool new"),
    ],
)
async def test_bad_values_are_refused_with_their_cause(change, cause):
    made = await helm(LEAST | change, "template", "cd")
    assert made.returncode != 0 and cause in made.stderr
