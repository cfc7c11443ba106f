"""The application state that the routes use."""

from functools import cached_property

from bus.erasures import FilteredLog
from edge.app.backends import create_key_lock
from edge.app.node import Node
from edge.http.auth import Authenticator
from edge.http.request_index.index import RequestIndex
from stages.registry import REGISTRY
from stages.runtime.client import PipelineClient
from stages.runtime.dead_letters import DeadLetterQueue
from stages.runtime.monitor import StageMonitor
from stages.runtime.services import Services


class AppState(Node):
    """A node with its HTTP components. Each is built on first use, so a stage process builds only those it serves."""

    def __init__(self, services: Services, log: FilteredLog) -> None:
        self.request_index = RequestIndex(log, services)  # every process needs it, for erasure
        self.open_request_count = 0
        super().__init__(services, log, self.request_index.delete_erased)

    @cached_property
    def authenticator(self) -> Authenticator:
        return Authenticator(self.services, create_key_lock(self.services, self.log))

    @cached_property
    def pipeline_client(self) -> PipelineClient:
        return PipelineClient(self.bus, self.pubsub, self.services.store)

    @cached_property
    def dead_letters(self) -> DeadLetterQueue:
        return DeadLetterQueue(self.bus, self.log, self.services.store, self.topics)

    @cached_property
    def monitor(self) -> StageMonitor:
        return StageMonitor(self.log, self.services.store, REGISTRY)
