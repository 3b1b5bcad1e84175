"""Who is calling."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass

from crossdock_router.errors import RouterError


@dataclass(frozen=True, slots=True)
class Caller:
    """The tenant that a key belongs to, and its role."""

    tenant: str
    admin: bool
    monitor: bool = False

    def owns(self, tenant: str) -> bool:
        return self.admin or tenant == self.tenant

    def require_monitor(self) -> None:
        if not (self.monitor or self.admin):
            message = f"This needs a monitor or admin key; tenant {self.tenant} is neither."
            raise RouterError("permission_denied", message)

    def require_caller(self) -> None:
        if self.monitor:
            message = f"Tenant {self.tenant} is a monitor, and may read only /metrics and /scale."
            raise RouterError("permission_denied", message)

    def require_admin(self) -> None:
        if not self.admin:
            raise RouterError(
                "permission_denied", f"This needs an admin key; tenant {self.tenant} is no admin."
            )


ANY_ADMIN = Caller("", admin=True)


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Keyring:
    """Maps API keys to callers. It holds only digests, so no log or timing can reveal a key."""

    def __init__(self, callers: Mapping[bytes, Caller] | None) -> None:
        """None means that the policy has no tenants, so anyone may do anything."""
        self._anyone = ANY_ADMIN if callers is None else None
        self._callers = {known[:8]: (known, caller) for known, caller in (callers or {}).items()}

    def identify(self, authorization: str | None) -> Caller:
        if self._anyone is not None:
            return self._anyone
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not (key := key.strip()):
            raise RouterError(
                "invalid_api_key",
                "This router needs a key. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY', "
                "or set CROSSDOCK_API_KEY for the command line.",
            )
        given = digest(key)
        entry = self._callers.get(given[:8])
        if entry is None or not hmac.compare_digest(entry[0], given):
            raise RouterError("invalid_api_key", "The key matches no tenant.")
        return entry[1]
