"""One module for each provider protocol. A preset names the module, whose `ADAPTER` is the class."""

from importlib import import_module

from moebus.providers.adapters.base import Adapter
from moebus.providers.targets import Provider

# Used when the preset's adapter does not support the endpoint's `dialect` setting.
ADAPTER_BY_DIALECT = {"chat": "openai", "responses": "openai", "messages": "anthropic", "ollama": "ollama"}


def create_adapter(provider: Provider) -> Adapter:
    adapter_class: type[Adapter] = import_module(f"{__name__}.{provider.preset.adapter}").ADAPTER
    if (dialect := provider.settings.dialect) and dialect not in adapter_class.dialects:
        adapter_class = import_module(f"{__name__}.{ADAPTER_BY_DIALECT[dialect]}").ADAPTER
    return adapter_class(provider)
