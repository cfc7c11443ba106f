"""Pub/sub on Redis. A process has one subscription, and publishes the tokens of all its requests in batches."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import orjson
from redis.exceptions import RedisError

from bus.pubsub.protocols import Listener, PubSubMessage
from moebus.core.tasks import run_in_background
from moebus.store.protocols import STORE_RETRY_POLICY
from moebus.store.redis import PREFIX, RedisStore

PROGRESS_DELAY_S = 0.05  # batches progress messages, so that reporting does not slow the request
PING_INTERVAL_S = 3.0


class RedisPubSub:
    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._listeners: dict[bytes, Listener] = {}
        self._outbox: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)
        self._flush_due = asyncio.Event()
        self._subscribed = asyncio.Event()

    def listen(self, channel: str, listener: Listener) -> None:
        self._listeners[(PREFIX + channel).encode()] = listener

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with run_in_background(self._receive_messages()), run_in_background(self._run_flush_loop()):
            if self._listeners:
                await self._subscribed.wait()
            yield
        await self._flush_outbox()

    def send(self, channel: str, message: PubSubMessage) -> None:
        if message.kind != "progress":
            self._flush_due.set()
        elif not self._outbox:
            asyncio.get_running_loop().call_later(PROGRESS_DELAY_S, self._flush_due.set)
        self._outbox[channel].append(tuple(message))

    async def _run_flush_loop(self) -> None:
        while True:
            await self._flush_due.wait()
            self._flush_due.clear()
            await self._flush_outbox()

    async def _flush_outbox(self) -> None:
        outbox, self._outbox = self._outbox, defaultdict(list)
        commands = [
            self._store.send_command("PUBLISH", PREFIX + name, orjson.dumps(batch)) for name, batch in outbox.items()
        ]
        await asyncio.gather(*commands, return_exceptions=True)  # the result also contains any lost text

    async def _receive_messages(self) -> None:
        attempt = 0
        while self._listeners:
            try:
                async with self._store.client.pubsub() as subscription:
                    await subscription.subscribe(*self._listeners)
                    while True:
                        message = await subscription.get_message(timeout=PING_INTERVAL_S)
                        if message is None:
                            await subscription.ping()  # detects a dead connection, which looks idle
                        elif message["type"] == "subscribe":
                            self._subscribed.set()
                        elif message["type"] == "message":
                            for fields in orjson.loads(message["data"]):
                                self._listeners[message["channel"]](PubSubMessage(*fields))
            except RedisError, OSError:
                await STORE_RETRY_POLICY.back_off(attempt := attempt + 1)
