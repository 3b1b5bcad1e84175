"""Reads the keys and certificates that a policy names but never holds."""

import base64
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from crossdock_policies.encoding import decode_text
from crossdock_policies.policy.schema import Key, Policy, Webhook
from crossdock_router.policy.tenants import Caller, Keyring, digest


@dataclass(frozen=True)
class Access:
    """How to connect to a pool. A change needs new connections."""

    key: str | None = None
    tls: ssl.SSLContext | None = None
    host_name: str | None = None


@dataclass
class Secrets:
    """The tenants' keys, and the pools' keys and certificates."""

    keyring: Keyring
    access: dict[str, Access]
    # A tenant whose key is missing is locked out; the router never opens up instead.
    problems: list[str] = field(default_factory=list)


class SecretReader:
    """Reads secrets from the environment and from files."""

    def __init__(self, folder: Path) -> None:
        """Relative paths start at `folder`, which holds the policy file."""
        self._folder = folder
        self._contexts: dict[str | None, ssl.SSLContext] = {}

    def read(self, policy: Policy) -> Secrets:
        problems: list[str] = []
        callers: dict[bytes, Caller] = {}
        for name, tenant in policy.tenants.items():
            for key in tenant.all_keys:
                try:
                    own = Caller(name, tenant.admin, tenant.monitor)
                    caller = callers.setdefault(self._digest(key), own)
                except ValueError as error:
                    problems.append(f"tenants.{name}: {error}")
                    continue
                if caller.tenant != name:
                    problems.append(f"tenants.{name}: has the same key as {caller.tenant}")
            try:
                if tenant.webhook:
                    signing_key(tenant.webhook)
            except ValueError as error:
                problems.append(f"tenants.{name}.webhook: {error}")
        access = {}
        for name, pool in policy.pools.items():
            try:
                secure = any("https://" in url for url in pool.endpoints)
                access[name] = Access(
                    _from_environment(pool.key_env) if pool.key_env else None,
                    self._tls(pool.ca_file) if secure else None,
                )
            except ValueError as error:
                problems.append(f"pools.{name}: {error}")
                access[name] = Access()
        return Secrets(Keyring(callers if policy.tenants else None), access, problems)

    def _digest(self, key: Key) -> bytes:
        if key.key_sha256:
            return bytes.fromhex(key.key_sha256)
        if key.key_env:
            return digest(_from_environment(key.key_env))
        path = self._path(key.key_file or "")
        try:
            return digest(_checked(decode_text(path.read_bytes()), str(path)))
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None

    def _tls(self, ca_file: str | None) -> ssl.SSLContext:
        if ca_file not in self._contexts:
            path = self._path(ca_file) if ca_file else None
            try:
                self._contexts[ca_file] = ssl.create_default_context(cafile=path)
            except OSError as error:
                raise ValueError(f"cannot read certificates from {path}: {error}") from None
        return self._contexts[ca_file]

    def _path(self, name: str) -> Path:
        return self._folder / Path(name).expanduser()


def signing_key(webhook: Webhook) -> bytes:
    """As in OpenAI's SDK, a secret that starts with `whsec_` is in Base64."""
    secret = _from_environment(webhook.secret_env)
    if not secret.startswith("whsec_"):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        raise ValueError(f"{webhook.secret_env} must hold Base64 after whsec_") from None


def _from_environment(variable: str) -> str:
    return _checked(os.environ.get(variable, ""), f"the router's variable {variable}")


def _checked(text: str, source: str) -> str:
    key = text.strip()
    if not key:
        raise ValueError(f"{source} is empty or not set")
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{source} must hold one line of printable ASCII")
    return key
