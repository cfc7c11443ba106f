"""Per-key usage and budgets, across all processes.

A call first reserves its maximum usage. It is admitted while spent plus reserved is under the budget, so only the
last admitted call can exceed the budget.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from pydantic import TypeAdapter

from moebus.auth.api_keys import ApiKey
from moebus.core.errors import MoebusError
from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.heartbeat import LEASE_S
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

RESERVE_RETRY_S = 0.03
PROCESS_TTL_S = 3600.0
ACCOUNT_TTL_S = 62 * 24 * 3600.0


@dataclass(slots=True, frozen=True)
class Amount:
    tokens: int = 0
    usd: float = 0.0

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.tokens + other.tokens, self.usd + other.usd)

    def __sub__(self, other: Amount) -> Amount:
        return Amount(self.tokens - other.tokens, self.usd - other.usd)


ZERO = Amount()


@dataclass(slots=True)
class _ProcessUsage:
    """One process's part of an account."""

    held: Amount
    written_at: float
    spent: Amount  # cumulative, so that retrying a write whose reply was lost is idempotent


@dataclass(slots=True)
class Account:
    date: str = ""  # in UTC
    day: Amount = ZERO
    month: Amount = ZERO
    shares: dict[str, _ProcessUsage] = field(default_factory=dict)


@dataclass(slots=True)
class _LocalUsage:
    """This process's reservations for one key, and its usage since the process started."""

    reservations: list[Amount] = field(default_factory=list)
    spent: Amount = ZERO
    reported: Amount = ZERO  # the part of `spent` that the store is known to have
    is_synced: bool = True  # the store has every change
    write_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    reserve_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # FIFO order for calls that wait for budget


_ACCOUNT = TypeAdapter(Account)


def _parse_account(stored: bytes | None, now: float) -> Account:
    account = _ACCOUNT.validate_json(stored) if stored else Account()
    today = datetime.fromtimestamp(now, UTC).date().isoformat()
    if today > account.date:  # never roll back: another machine's clock may be ahead
        month = account.month if today[:7] == account.date[:7] else ZERO
        account.date, account.day, account.month = today, ZERO, month
    account.shares = {name: s for name, s in account.shares.items() if s.written_at > now - PROCESS_TTL_S}
    return account


def _find_exceeded_budget(key: ApiKey, account: Account, reserved: Amount = ZERO) -> str | None:
    """Return the name of the exhausted budget setting. Monthly budgets are checked first."""
    day, month = account.day + reserved, account.month + reserved
    for setting, used in (
        ("tokens_per_month", month.tokens),
        ("usd_per_month", month.usd),
        ("tokens_per_day", day.tokens),
        ("usd_per_day", day.usd),
    ):
        if (budget := getattr(key, setting)) is not None and used >= budget:
            return setting
    return None


def _build_budget_error(key: ApiKey, setting: str, account: Account) -> MoebusError:
    today = datetime.fromisoformat(account.date).replace(tzinfo=UTC)
    next_month = (today.replace(day=1) + timedelta(days=32)).replace(day=1)
    reset_at = today + timedelta(days=1) if setting.endswith("day") else next_month
    message = f"This key has used its budget ({setting}: {getattr(key, setting)}) until {reset_at:%Y-%m-%d %H:%M} UTC."
    return MoebusError("budget_exceeded", message, retry_after_s=reset_at.timestamp() - time.time())


class BudgetTracker:
    def __init__(self, store: KeyValueStore, sync_interval_s: float = 1.0) -> None:
        self._sync_interval_s = sync_interval_s
        self._store = store
        self._process_id = store.heartbeat.process_id
        self._usage_by_key: defaultdict[str, _LocalUsage] = defaultdict(_LocalUsage)
        self._sync_requested = asyncio.Event()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            async with run_in_background(run_periodically(0, self._sync_when_due)):
                yield
        finally:
            await self._sync_all()

    async def get_account(self, key_id: str) -> Account:
        if key_id in self._usage_by_key and not self._usage_by_key[key_id].is_synced:
            return (await self._sync_account(key_id))[0]
        return _parse_account(await self._store.get(f"spend:{key_id}"), time.time())

    async def reserve_usage(self, key: ApiKey, max_usage: Amount) -> None:
        """Wait while the calls in flight might use up the budget. The caller must then call `settle_usage`."""
        usage = self._usage_by_key[key.id]
        async with usage.reserve_lock:
            while True:
                account, admitted = await self._sync_account(key.id, (key, max_usage))
                if admitted:
                    return
                if setting := _find_exceeded_budget(key, account):
                    raise _build_budget_error(key, setting, account)
                await asyncio.sleep(RESERVE_RETRY_S)

    def settle_usage(self, key_id: str, spent: Amount, reserved: Amount | None = None) -> None:
        """Synchronous, so a cancelled call is charged too. One write stores both `spent` and the release."""
        usage = self._usage_by_key[key_id]
        usage.spent, usage.is_synced = usage.spent + spent, False
        if reserved is not None:
            usage.reservations.remove(reserved)
            self._sync_requested.set()

    async def _sync_when_due(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._sync_interval_s):
                await self._sync_requested.wait()
        self._sync_requested.clear()
        await self._sync_all()

    async def _sync_all(self) -> None:
        for key_id, usage in list(self._usage_by_key.items()):
            if not usage.is_synced:
                with suppress(StoreUnavailableError):  # the usage stays unsynced, and is retried
                    await self._sync_account(key_id)

    async def _sum_other_reservations(self, account: Account, now: float) -> Amount:
        """Exclude dead processes. A recent write proves that a process is alive, with no round trip."""
        shares = {name: share for name, share in account.shares.items() if share.held != ZERO}
        idle = [name for name, share in shares.items() if share.written_at < now - LEASE_S]
        dead = await self._store.heartbeat.find_dead_processes(idle)
        return sum((share.held for name, share in shares.items() if name not in dead), ZERO)

    async def _sync_account(self, key_id: str, requested: tuple[ApiKey, Amount] | None = None) -> tuple[Account, bool]:
        """Write this process's usage to the account, and reserve the `requested` amount if the budget allows."""
        usage, name = self._usage_by_key[key_id], f"spend:{key_id}"
        async with usage.write_lock:
            while True:
                stored, now = await self._store.get(name), time.time()
                account = _parse_account(stored, now)
                own_share = account.shares.pop(self._process_id, None)
                spent = usage.spent
                delta = spent - (own_share.spent if own_share else usage.reported)
                account.day, account.month = account.day + delta, account.month + delta
                reserved = sum(usage.reservations, ZERO)
                total = reserved + await self._sum_other_reservations(account, now) if requested else reserved
                granted = (
                    [requested[1]] if requested and not _find_exceeded_budget(requested[0], account, total) else []
                )
                account.shares[self._process_id] = _ProcessUsage(sum(granted, reserved), now, spent)
                usage.is_synced, reservation_count = False, len(usage.reservations)
                if await self._store.compare_and_swap(name, stored, _ACCOUNT.dump_json(account), ACCOUNT_TTL_S):
                    usage.reported, usage.is_synced = (
                        spent,
                        len(usage.reservations) == reservation_count and usage.spent == spent,
                    )
                    usage.reservations += granted
                    return account, bool(granted)
