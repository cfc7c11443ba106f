"""A harness that runs the model gateway without the edge or the bus."""

from contextlib import asynccontextmanager

import pytest

from moebus.config.providers import ProviderSettings
from moebus.core.caller import Caller
from moebus.core.chat import ChatRequest, Message, Tool
from moebus.core.errors import MoebusError
from moebus.providers.gateway import ModelGateway
from moebus.providers.registry import ModelRegistry

ANN = Caller("ann")
ADD_TOOL = Tool("add", "Add two numbers.", {"type": "object", "properties": {"a": {"type": "number"}}})
KEY = "sk-test/Zq81+made-up-0123456789"


def build_request(question="Hi", **fields):
    return ChatRequest([Message.from_text("user", question)], **fields)


class RecordingSink:
    """A sink that, like a client's stream, cannot restart after its first delta."""

    def __init__(self):
        self.deltas = []

    async def send(self, delta):
        self.deltas.append(delta)

    def restart(self):
        return not self.deltas

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)


class ProviderHarness:
    def __init__(self, registry, model_gateway):
        self.registry = registry
        self.model_gateway = model_gateway

    async def chat(self, name="all", request=None, caller=ANN, sink=None):
        return await self.model_gateway.chat(
            self.registry.resolve_route(name), request or build_request(), caller, sink
        )

    async def expect_error(self, *arguments, **options):
        with pytest.raises(MoebusError) as raised:
            await self.chat(*arguments, **options)
        return raised.value.info

    def get_circuit_state(self, name):
        route = self.registry.resolve_route(name)
        return self.model_gateway.failover.breaker.get_state(route.targets[0], route)

    def count_waiting(self, endpoint):
        queues = self.model_gateway.failover.limiters[endpoint]._queues  # noqa: SLF001 - not yet in the shared state
        return sum(map(len, queues.values()))


@asynccontextmanager
async def open_harness(store, settings):
    registry = ModelRegistry(ProviderSettings.model_validate(settings), {"TEST_KEY": KEY}, store)
    model_gateway = ModelGateway(registry, store)
    async with registry.lifespan(), model_gateway.lifespan():
        yield ProviderHarness(registry, model_gateway)


def configure_three_models(upstream, kind="openai", **first_endpoint):
    """Models a, b and c on separate endpoints, and the alias `all`. `first_endpoint` overrides a's endpoint."""
    endpoints = {
        "one": upstream.endpoint(kind) | first_endpoint,
        "two": upstream.endpoint(),
        "three": upstream.endpoint(),
    }
    return {"endpoints": endpoints, "aliases": {"all": ["a@one", "b@two", "c@three"]}}


def configure_one_model(upstream, kind="openai", model="m", spec=None, **endpoint):
    """One model, with the alias `all`."""
    name = f"{model}@lab"
    endpoints = {"lab": upstream.endpoint(kind, **endpoint)}
    return {"endpoints": endpoints, "models": [{"model": name, **(spec or {})}], "aliases": {"all": [name]}}
