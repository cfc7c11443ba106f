"""Authentication and per-key rate limits."""

import hmac
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from moebus.auth.api_keys import ApiKey
from moebus.auth.key_lock import RECOVERY_HINT, KeyLock
from moebus.auth.rate_limit import acquire_rate_limit
from moebus.core.errors import MoebusError
from moebus.core.hosts import is_loopback
from moebus.store.protocols import StoreUnavailableError
from stages.runtime.services import Services


@dataclass(slots=True, frozen=True)
class Principal:
    owner: str
    admin: bool = False
    key: ApiKey | None = None

    @property
    def owner_filter(self) -> str | None:
        """The owner whose data a listing is limited to. None for an admin, who sees every owner's."""
        return None if self.admin else self.owner

    def resolve_owner(self, requested: str | None) -> str:
        """Return `requested`, or by default the key's owner. Only an admin may request another owner."""
        if requested and requested != self.owner and not self.admin:
            message = f"Only an admin key may name another owner: owner={requested[:200]}."
            raise MoebusError("forbidden", message, param="owner")
        return requested or self.owner


ADMIN = Principal("admin", admin=True)


class Authenticator:
    def __init__(self, services: Services, lock: KeyLock) -> None:
        self.lock = lock
        self._keys = services.keys
        self._store = services.store
        # CLI commands read this token from the data directory, so they need no API key.
        self.local_token = secrets.token_urlsafe(32)
        admin_key = services.environment.get("MOEBUS_API_KEY", "").strip()
        self._admin_keys = [key.encode() for key in (self.local_token, admin_key) if key]
        self._has_admin_key = bool(admin_key)

    @property
    def has_keys(self) -> bool:
        """MOEBUS_API_KEY is configuration, so unlike a stored key it locks the gateway only while it is set."""
        return self._has_admin_key or self.lock.is_locked

    async def authenticate_request(self, headers: Mapping[str, str]) -> Principal:
        if not self.has_keys:
            _check_same_origin(headers)
            return ADMIN
        bearer = headers.get("authorization", "").partition(" ")[2].strip()
        for secret in filter(None, (headers.get("x-api-key"), bearer)):
            if any(hmac.compare_digest(secret.encode("latin-1"), key) for key in self._admin_keys):
                return ADMIN
            with suppress(StoreUnavailableError):  # then only the keys that this process already knows are valid
                if key := await self._keys.verify_secret(secret):
                    return Principal(key.owner, key.admin, key)
        message = "Send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        if not (self._has_admin_key or self._keys.has_valid_key):
            message += f" The key store holds no valid key. {RECOVERY_HINT}"
        raise MoebusError("unauthorized", message)

    async def check_rate_limit(self, principal: Principal) -> None:
        if (
            (key := principal.key)
            and key.rpm
            and (retry_after_s := await acquire_rate_limit(self._store, f"rate:{key.id}", key.rpm))
        ):
            raise MoebusError("rate_limited", f"Rate limit exceeded: rpm={key.rpm}.", retry_after_s=retry_after_s)


def _check_same_origin(headers: Mapping[str, str]) -> None:
    """Without keys, this check prevents cross-site requests and DNS rebinding through the user's browser."""
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    with suppress(ValueError):
        is_same_origin = origin is None or urlsplit(origin).netloc == host
        if is_same_origin and is_loopback(urlsplit(f"//{host}").hostname or ""):
            return
    raise MoebusError("forbidden", "Without keys, moebus refuses a foreign Host or Origin. Set MOEBUS_API_KEY.")
