"""The policy that this replica routes by."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import structlog

from crossdock_policies.classify import Classifier
from crossdock_policies.policy.conditions import SECRET_HEADER
from crossdock_policies.policy.load import load_stored_policy
from crossdock_policies.policy.schema import Policy
from crossdock_router.policy.secrets import Access, SecretReader, Secrets
from crossdock_router.policy.tenants import Keyring
from crossdock_router.policy.versions import PolicyVersion

log = structlog.get_logger()

SECRETS_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class CompiledPolicy:
    """A policy, with its rules compiled and its keys read."""

    policy: Policy
    classifier: Classifier
    keyring: Keyring
    recorded_headers: frozenset[str]
    record: PolicyVersion | None = None
    version: int = 0


class LivePolicy:
    """Holds the current `CompiledPolicy`, and switches to later versions."""

    def __init__(
        self,
        policy: Policy,
        secrets: SecretReader,
        prepare: Callable[[Policy, Mapping[str, Access], bool], Awaitable[None]],
        commit: Callable[[Policy, Mapping[str, Access]], None],
        needs_tenants: bool,
    ) -> None:
        """`prepare` readies the fleet for a new policy, and `commit` switches it over."""
        self._needs_tenants = needs_tenants
        self._secrets = secrets
        self._prepare = prepare
        self._commit = commit
        self._lock = asyncio.Lock()
        self._problems: list[str] = []
        self._started = False
        self.current = self._build(policy, secrets.read(policy), None)

    def problems(self, policy: Policy) -> list[str]:
        """Why this replica could not run the policy as written."""
        problems = self._secrets.read(policy).problems
        if self._needs_tenants and not policy.tenants:
            problems.append(
                "the policy has no tenants, so anyone who can reach this router could use and "
                "reconfigure it; add tenants, listen on loopback, or pass --allow-anonymous"
            )
        return problems

    async def activate(self, record: PolicyVersion | None) -> None:
        """Moves to a later version. None starts on the file's policy, which has no version yet."""
        async with self._lock:
            if self._started and (record is None or record.version <= self.current.version):
                return
            policy = self.current.policy
            if record is not None:
                policy = load_stored_policy(record.text, f"version {record.version}")
            secrets = self._read_secrets(policy)
            await self._prepare(policy, secrets.access, self._started)
            self.current = self._build(policy, secrets, record)
            self._commit(policy, secrets.access)
            self._started = True
            if record is not None:
                log.info(
                    "policy_live", version=record.version, source=record.source, by=record.author
                )

    async def reread_secrets(self) -> None:
        """A rotated key file takes effect without an edit."""
        tenants = self.current.policy.tenants.values()
        if any(key.key_file for tenant in tenants for key in tenant.all_keys):
            keyring = self._keyring(self.current.policy, self._read_secrets(self.current.policy))
            self.current = dataclasses.replace(self.current, keyring=keyring)

    def _read_secrets(self, policy: Policy) -> Secrets:
        secrets = self._secrets.read(policy)
        if secrets.problems and secrets.problems != self._problems:
            log.error("secrets_missing", problems=secrets.problems)
        self._problems = secrets.problems
        return secrets

    def _keyring(self, policy: Policy, secrets: Secrets) -> Keyring:
        # A replica on loopback may have published a policy that would leave this one open.
        return Keyring({}) if self._needs_tenants and not policy.tenants else secrets.keyring

    def _build(
        self, policy: Policy, secrets: Secrets, record: PolicyVersion | None
    ) -> CompiledPolicy:
        classifier = Classifier(policy)
        named = {name for name in classifier.header_names if not SECRET_HEADER.search(name)}
        return CompiledPolicy(
            policy,
            classifier,
            self._keyring(policy, secrets),
            frozenset(named | {"user-agent", "x-irid"}),
            record,
            record.version if record else 0,
        )
