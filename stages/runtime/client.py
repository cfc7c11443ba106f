"""Request-reply over the bus: publish an interactive request, and stream its answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from bus.events.requests import Outcome, RequestReceived, Result
from bus.job_queue import INTERACTIVE_HEADER
from bus.protocols import Bus, Record, publish_for_client
from bus.pubsub.protocols import CANCEL_CHANNEL, PubSub, PubSubMessage
from bus.topics import REPLIES
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.response import Delta, DeltaSink, Reply
from moebus.store.protocols import KeyValueStore, StoreUnavailableError
from stages.runtime.answer_stream import AnswerReader
from stages.runtime.cancellation import CANCELLED_ERROR, DEADLINE_ERROR
from stages.runtime.checkpoints import CheckpointStore

DEADLINE_GRACE_S = 2.0  # lets the current stage report the timeout, with its trace
# The first byte commits the HTTP status, so progress is delayed until a fast failure could have set its own.
PROGRESS_DELAY_S = 1.0

INTERRUPTED_ERROR = ErrorInfo("interrupted", "The answer stream was interrupted, because its worker stopped.")


class _PendingRequest:
    """Buffers the messages and the result of one request until its client's task reads them."""

    def __init__(self) -> None:
        self.updated = asyncio.Event()
        self.reader = AnswerReader()
        self.result: Result | None = None
        self._messages: list[PubSubMessage] = []
        self._delays_progress = True

    def add_message(self, message: PubSubMessage) -> None:
        self._messages.append(message)
        if message.kind != "progress" or not self._delays_progress:
            self.release_messages()

    def release_messages(self) -> None:
        self._delays_progress = False
        self.updated.set()

    def read_deltas(self) -> list[Delta]:
        messages, self._messages = self._messages, []
        reasoning, text = [], []
        for message in messages:
            match self.reader.read_message(message):
                case "reset":  # the client cannot discard what it has received
                    raise INTERRUPTED_ERROR.to_exception()
                case "delta":
                    text.append(message.text)
                case "reasoning":
                    reasoning.append(message.text)
                case "progress":
                    reasoning.append(message.text + "\n")
        return [delta for delta in (Delta(reasoning="".join(reasoning)), Delta("".join(text))) if delta.has_content]


class PipelineClient:
    def __init__(self, bus: Bus, pubsub: PubSub, store: KeyValueStore) -> None:
        self.edge_id = store.heartbeat.process_id
        self._bus = bus
        self._pubsub = pubsub
        self._store = store
        self._pending: dict[str, _PendingRequest] = {}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Enter this before the bus and pub/sub start."""
        self._bus.listen(REPLIES, self._on_reply)
        self._pubsub.listen(self.edge_id, self._on_message)
        yield

    async def send_request(
        self,
        event: RequestReceived,
        sink: DeltaSink | None,
        explain_cancellation: Callable[[], ErrorInfo] = lambda: CANCELLED_ERROR,
    ) -> Reply:
        """Cancelling this ends the request with the error that `explain_cancellation` returns."""
        request = event.request
        assert request.deadline is not None
        request.edge, request.reply_to = self.edge_id, REPLIES
        pending = self._pending[event.key] = _PendingRequest()
        timer = asyncio.get_running_loop().call_later(PROGRESS_DELAY_S, pending.release_messages)
        try:
            await publish_for_client(self._bus, Record.from_event(event, None, **{INTERACTIVE_HEADER: self.edge_id}))
            async with asyncio.timeout(request.deadline + DEADLINE_GRACE_S - time.time()):
                result = await self._wait_for_result(pending, sink)
        except asyncio.CancelledError:
            await self._fail_request(event, explain_cancellation())
            raise
        except TimeoutError:
            result = await self._fail_request(event, DEADLINE_ERROR)
        except MoebusError as error:
            result = await self._fail_request(event, error.info)
        finally:
            timer.cancel()
            del self._pending[event.key]
        reply = result.to_reply()
        if sink and not reply.cached:  # a cache hit has streamed nothing, and its header must go first
            deltas = pending.read_deltas()
            if (remainder := pending.reader.get_remainder(reply.text)) is None:
                raise INTERRUPTED_ERROR.to_exception()
            for delta in [*deltas, Delta(remainder)] if remainder else deltas:
                await sink.send(delta)
        return reply

    async def _wait_for_result(self, pending: _PendingRequest, sink: DeltaSink | None) -> Result:
        while True:
            await pending.updated.wait()
            pending.updated.clear()
            if pending.result:
                return pending.result
            if sink:
                for delta in pending.read_deltas():
                    await sink.send(delta)

    async def _fail_request(self, event: RequestReceived, problem: ErrorInfo) -> Result:
        """Commit the outcome from the edge. The request's current stage publishes it, with the trace."""
        outcome = Outcome(error=problem)
        with suppress(StoreUnavailableError):
            outcome = await CheckpointStore.from_event(self._store, event).commit_outcome(outcome)
        self._pubsub.send(CANCEL_CHANNEL, PubSubMessage(event.key, "cancel"))
        return Result.from_outcome(event.id, event.owner, outcome)

    def _on_message(self, message: PubSubMessage) -> None:
        if pending := self._pending.get(message.key):
            pending.add_message(message)

    def _on_reply(self, record: Record) -> None:
        if pending := self._pending.get((record.key or b"").decode(errors="replace")):
            decoded = record.event
            pending.result = decoded if isinstance(decoded, Result) else Result.model_validate_json(record.value)
            pending.updated.set()
