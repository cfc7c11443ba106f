"""Anthropic's Messages API."""

from moebus.core.chat import ChatRequest
from moebus.dialects.anthropic_messages.render_request import CACHE_CONTROL, MessagesUpstream
from moebus.dialects.protocols import drop_nulls
from moebus.providers.adapters.base import Adapter, ModelCapabilities, Prepared
from moebus.providers.targets import Target

API_VERSION = "2023-06-01"


class AnthropicAdapter(Adapter):
    dialects = ("messages",)
    listing_path = "/models?limit=1000"
    limits_parallel_calls = forwards_error_message = True
    cache_control = CACHE_CONTROL

    def build_auth_headers(self) -> dict[str, str]:
        return drop_nulls({"anthropic-version": API_VERSION, "x-api-key": self.provider.key})

    def build_chat_request(
        self, request: ChatRequest, dialect: str, target: Target, caps: ModelCapabilities, rejected: frozenset[str]
    ) -> Prepared:
        upstream = MessagesUpstream(target.family.thinking_budgets)
        return upstream.write_request(request), upstream.create_reader(request)


ADAPTER = AnthropicAdapter
