"""What the API server holds for a container: its variables, and the files of its volumes."""

import base64

from support.kubernetes.control_plane import CORE, PORT
from support.kubernetes.network import NODE_ADDRESS


async def environment(api, container):
    found = {"KUBERNETES_SERVICE_HOST": NODE_ADDRESS, "KUBERNETES_SERVICE_PORT": str(PORT)}
    for source in container.get("envFrom", ()):
        found |= await _secret(api, source["secretRef"]["name"])
    for variable in container.get("env", ()):
        if "valueFrom" in variable:
            reference = variable["valueFrom"]["secretKeyRef"]
            found[variable["name"]] = (await _secret(api, reference["name"]))[reference["key"]]
        else:
            found[variable["name"]] = variable.get("value", "")
    return found


async def volume_files(api, pod, source):
    """Returns the text of each file of a volume, or of one source of a projected volume."""
    match source:
        case {"projected": {"sources": sources}}:
            parts = [await volume_files(api, pod, each) for each in sources]
            return {name: text for part in parts for name, text in part.items()}
        case {"configMap": {"name": name}}:
            return (await api.call("GET", f"{CORE}/configmaps/{name}"))["data"]
        case {"secret": {"secretName": name}}:
            return await _secret(api, name)
        case {"serviceAccountToken": {"path": path}}:
            owner = {"kind": "Pod", "apiVersion": "v1", "name": pod["metadata"]["name"]}
            account = f"{CORE}/serviceaccounts/{pod['spec']['serviceAccountName']}"
            issued = await api.call("POST", f"{account}/token", {"spec": {"boundObjectRef": owner}})
            return {path: issued["status"]["token"]} if issued else {}
        case {"downwardAPI": {"items": items}}:
            fields = {item["path"]: item["fieldRef"]["fieldPath"] for item in items}
            return {p: pod["metadata"][f.removeprefix("metadata.")] for p, f in fields.items()}
        case {"emptyDir": _}:
            return {}
    raise NotImplementedError(source)


async def _secret(api, name):
    found = await api.call("GET", f"{CORE}/secrets/{name}")
    assert found, f"There is no Secret {name}."
    return {key: base64.b64decode(value).decode() for key, value in found["data"].items()}
