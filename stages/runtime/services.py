"""The shared dependencies of the stages and the direct path."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bus.events.usage import UsageLog
from moebus.agents.service import AgentServices
from moebus.auth.api_keys import ApiKeyStore
from moebus.auth.budgets import BudgetTracker
from moebus.classification.topic_classifier import TopicClassifier
from moebus.config.profile import Profile
from moebus.config.settings import Config, Environment
from moebus.config.template import Template
from moebus.core.caller import Caller, Priority
from moebus.core.calls import Cause
from moebus.memory.service import MemoryService
from moebus.providers.embedding import EmbeddingService
from moebus.providers.gateway import ModelGateway
from moebus.providers.limits.queue_time import QueueTime
from moebus.providers.local_embedder import LocalEmbedder
from moebus.providers.recorder import CallCache, CallRecorder
from moebus.providers.registry import ModelRegistry
from moebus.providers.usage_meter import UsageMeter
from moebus.store.catalog import Catalog
from moebus.store.protocols import KeyValueStore
from moebus.tools.registry import ToolRegistry


@dataclass(frozen=True)
class Services:
    config: Config
    environment: Environment
    data_dir: Path
    store: KeyValueStore
    registry: ModelRegistry
    pool: ModelGateway
    templates: Catalog[Template]
    profiles: Catalog[Profile]
    embedder: LocalEmbedder
    embedders: EmbeddingService
    classifier: TopicClassifier
    memory: MemoryService
    toolbox: ToolRegistry
    agents: AgentServices
    keys: ApiKeyStore
    budgets: BudgetTracker
    usage_log: UsageLog = field(default_factory=UsageLog, kw_only=True)

    def create_recorder(
        self,
        caller: Caller,
        deadline: float,
        call_cache: CallCache | None = None,
        *,
        cause: Cause | None = None,
        log_usage: bool = True,
    ) -> CallRecorder:
        """Create the recorder through which model calls are made. A caller with no `key_id` is charged to no budget.

        The calls count towards the cost of `cause`. Without one they appear only in the overview's totals.
        """
        queue_time = QueueTime() if caller.priority == Priority.JOB else None
        log_call = partial(self.usage_log.add_call, caller, cause) if log_usage else None
        meter = UsageMeter(self.keys, self.budgets, self.pool, log_call)
        return CallRecorder(self.pool, meter, caller, deadline, call_cache, queue_time)
