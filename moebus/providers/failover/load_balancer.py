"""Balance calls over the endpoints that serve the same model, with session affinity per conversation."""

from collections import Counter
from zlib import crc32

from cachetools import LRUCache

from moebus.core.caller import Caller
from moebus.core.chat import ChatRequest
from moebus.providers.targets import Target

MAX_AFFINITY_ENTRIES = 10_000
HASHED_CHARS = 2000
AFFINITY_WEIGHT = 4  # a warm prefix cache is worth this many more calls in flight


def hash_conversation(request: ChatRequest, caller: Caller) -> int:
    """Hash the owner, the end user and the first user message, which are stable across turns."""
    text = next((message.text for message in request.messages if message.role == "user"), "")
    identity = f"{caller.owner}\n{caller.end_user}\n{text[:HASHED_CHARS]}{text[-HASHED_CHARS:]}"
    return crc32(identity.encode(errors="replace"))


class LoadBalancer:
    def __init__(self) -> None:
        self.load: Counter[str] = Counter()  # this process's calls at each endpoint, running or waiting
        self._affinity = LRUCache[tuple[int, str], str](MAX_AFFINITY_ENTRIES)

    def order_targets(self, targets: list[Target], conversation: int) -> list[Target]:
        """Reorder the endpoints of each model by load. Processes under equal load compute the same order."""

        def score_load(target: Target) -> tuple[bool, int, int]:
            load = self.load[target.endpoint_name]
            full = load >= (target.provider.max_concurrency or load + 1)
            has_affinity = self._affinity.get((conversation, target.model)) == target.name
            return full, load - AFFINITY_WEIGHT * has_affinity, hash((conversation, crc32(target.name.encode())))

        stacks_by_model: dict[str, list[Target]] = {}
        for target in sorted(targets, key=score_load, reverse=True):
            stacks_by_model.setdefault(target.model, []).append(target)
        return [stacks_by_model[target.model].pop() for target in targets]

    def record_affinity(self, conversation: int, target: Target) -> None:
        self._affinity[conversation, target.model] = target.name
