import time

from moebus.core.caller import Caller
from moebus.providers.call_log import MAX_ENTRIES, PAGE_COUNT, PAGE_SIZE, PAGES_PER_READ, CallLog, CallLogEntry
from moebus.store.sqlite import SqliteStore


async def test_newest_calls_are_listed_without_full_scan(tmp_path, monkeypatch):
    async with SqliteStore(tmp_path / "state.db").lifespan() as store:
        log, read_keys, get_many = CallLog(store), [], store.get_many
        total = PAGE_COUNT * PAGE_SIZE + MAX_ENTRIES

        def add_entry(owner, provider, model):
            log.add(Caller(owner), CallLogEntry(time.time(), provider, model, "worker", None, None, ""))

        async def list_models(owner, limit, provider=None):
            return [row["model"] for row in await log.list_entries(owner, limit, provider, None)]

        add_entry("bo", "lab", "early")
        for number in range(total):
            add_entry("ann", "lab" if number % MAX_ENTRIES else "rare", str(number))
            if number % MAX_ENTRIES == MAX_ENTRIES - 1:
                await log.sync()
        add_entry("bo", "lab", "late")
        monkeypatch.setattr(store, "get_many", lambda keys: read_keys.extend(keys) or get_many(keys))
        assert await list_models("ann", 100) == [str(total - offset) for offset in range(1, 101)]
        assert len(read_keys) == PAGES_PER_READ
        assert await list_models("ann", 100, "rare") == ["5000", "4000", "3000", "2000", "1000"]
        assert await list_models(None, 2) == ["late", str(total - 1)]
        assert [await list_models("bo", 100), await list_models("bo", 0), await list_models("cy", 9)] == [
            ["late", "early"],
            [],
            [],
        ]
