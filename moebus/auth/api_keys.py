"""API keys. Only a hash of each secret is stored."""

import hashlib
import hmac
import re
import secrets
import time
from contextlib import AbstractAsyncContextManager
from typing import Annotated

from pydantic import Field

from moebus.config.loader import ConfigModel
from moebus.core.errors import MoebusError
from moebus.store.cached_table import CachedTable
from moebus.store.protocols import KeyValueStore
from moebus.store.versions import UNCONDITIONAL, Precondition

REVOKED_PREFIX = "revoked:"
SECRET_PATTERN = re.compile(r"moebus-([0-9a-f]{12})-[0-9a-f]{48}")

Label = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]
Count = Annotated[int, Field(ge=0, le=10**15)]
Usd = Annotated[float, Field(ge=0, le=10**9)]


class KeySettings(ConfigModel):
    owner: Label = Field(min_length=1)
    name: Label = ""
    admin: bool = False
    models: list[Label] | None = None  # the templates, profiles and models that it may use; None for all
    profile: Label | None = None
    rpm: int | None = Field(None, gt=0, le=10**9)
    tokens_per_day: Count | None = None
    tokens_per_month: Count | None = None
    usd_per_day: Usd | None = None
    usd_per_month: Usd | None = None
    local_only: bool = False
    store_bodies: bool = True  # False makes `Cache-Control: no-store` the default of its requests

    @property
    def has_cost_budget(self) -> bool:
        return self.usd_per_day is not None or self.usd_per_month is not None

    @property
    def has_budget(self) -> bool:
        return self.has_cost_budget or self.tokens_per_day is not None or self.tokens_per_month is not None


class ApiKey(KeySettings):
    id: str
    created_at: float
    secret_hash: str


def _hash_secret(secret: str) -> str:
    """A fast hash is enough, since a secret is 192 random bits."""
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiKeyStore:
    def __init__(self, store: KeyValueStore) -> None:
        # An unknown field may be a restriction from a newer release, so such a key is refused.
        self._table = CachedTable(store, "keys", ApiKey, strict=True)

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._table.lifespan()

    @property
    def ever_created(self) -> bool:
        return self._table.ever_had_rows

    @property
    def has_valid_key(self) -> bool:
        return any(map(self._is_active, self._table.rows))

    async def list_keys(self) -> list[ApiKey]:
        await self._table.refresh()
        active = (key for key_id, key in self._table.rows.items() if self._is_active(key_id))
        return sorted(active, key=lambda key: key.created_at)

    def list_unreadable(self) -> dict[str, str]:
        """The error message by key id. These keys are refused."""
        return {key_id: error for key_id, error in self._table.unreadable.items() if self._is_active(key_id)}

    def get_version(self, key: ApiKey) -> str:
        """If `key` is already outdated, the result is a version that matches no row."""
        return self._table.versions[key.id] if self._table.rows.get(key.id) == key else "outdated"

    async def get(self, key_id: str) -> ApiKey | None:
        key = await self._table.find_row(key_id)
        return key if self._is_active(key_id) else None

    async def verify_secret(self, secret: str) -> ApiKey | None:
        key = await self.get(match[1]) if (match := SECRET_PATTERN.fullmatch(secret)) else None
        return key if key and hmac.compare_digest(key.secret_hash.encode(), _hash_secret(secret).encode()) else None

    async def create_key(self, settings: KeySettings) -> tuple[ApiKey, str]:
        key_id = secrets.token_hex(6)
        secret = f"moebus-{key_id}-{secrets.token_hex(24)}"
        fields = {name: getattr(settings, name) for name in KeySettings.model_fields}
        key = ApiKey(**fields, id=key_id, created_at=time.time(), secret_hash=_hash_secret(secret))
        await self._table.put(key_id, key)
        return key, secret

    async def update_key(
        self, key_id: str, settings: KeySettings, precondition: Precondition = UNCONDITIONAL
    ) -> tuple[ApiKey, str]:
        """Return the key and its new version. An omitted field grants nothing: limits stay, and `admin` is removed."""
        names = (settings.model_fields_set & KeySettings.model_fields.keys()) | {"admin"}

        def apply_settings(current: ApiKey | None) -> ApiKey:
            if current is None:
                raise MoebusError("conflict", f"The key '{key_id}' is unreadable. Revoke it, or upgrade moebus.")
            return current.model_copy(update={name: getattr(settings, name) for name in names})

        await self._require_active(key_id)
        changed = await self._table.update(key_id, apply_settings, precondition)
        await self._require_active(key_id)  # a concurrent revocation wins
        return changed

    async def revoke_key(self, key_id: str, precondition: Precondition = UNCONDITIONAL) -> None:
        """A revocation is a row of its own, which no edit can overwrite. It holds even if it becomes unreadable."""
        await self._require_active(key_id)
        precondition.check_version(key_id, self._table.versions[key_id])
        await self._table.copy_row(key_id, REVOKED_PREFIX + key_id)

    def _is_active(self, key_id: str) -> bool:
        return (
            key_id in self._table
            and not key_id.startswith(REVOKED_PREFIX)
            and REVOKED_PREFIX + key_id not in self._table
        )

    async def _require_active(self, key_id: str) -> None:
        await self._table.refresh()
        if not self._is_active(key_id):
            raise MoebusError("not_found", f"There is no key '{key_id[:40]}'. `moebus keys list` shows the ids.")
