"""List the destinations that can receive prompts and answers."""

import re
from collections.abc import Iterator

from moebus.config.settings import SERVER_SETTINGS
from stages.runtime.services import Services


def describe_data_destinations(services: Services) -> Iterator[str]:
    config = services.config
    destinations = {f"endpoint {name}": provider.url for name, provider in services.registry.providers.items()}
    for target in services.registry.listed.values():
        if target.provider.local and not target.local:
            destinations[f"model {target.name}"] = "Ollama's cloud"
    destinations |= {name: address for name in SERVER_SETTINGS if (address := getattr(config, name))}
    destinations |= config.get_destinations()
    yield "Data can go to:"
    for name, address in destinations.items():
        yield f"  {name}: {_strip_credentials(address)}"
    yield f"  data directory: {services.data_dir}"


def _strip_credentials(address: str) -> str:
    """Remove the URL's userinfo, and its query string, which may contain a key."""
    return re.sub("//.*@", "//", address).partition("?")[0]
