"""Find the model servers that are running on this machine."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp

from moebus.config.validators import is_valid_url
from moebus.core.errors import SetupError
from moebus.providers.adapters.base import SERVER_KINDS
from moebus.providers.presets import get_presets

# Ollama, vLLM, llama.cpp and LM Studio.
DEFAULT_URLS = "http://127.0.0.1:11434,http://127.0.0.1:8000,http://127.0.0.1:8080,http://127.0.0.1:1234"
PROBE_TIMEOUT_S = 2.0
_NOT_FOR_CHAT = re.compile(r"embed|rerank|whisper|minilm|\bbge-|bert\b", re.IGNORECASE)


@dataclass(slots=True, frozen=True)
class DiscoveredServer:
    kind: str
    url: str
    models: list[str]  # chat models only, excluding cloud models


def get_probe_urls(environment: Mapping[str, str]) -> list[str]:
    urls = [environment.get("OLLAMA_URL", ""), *environment.get("MOEBUS_DISCOVER", DEFAULT_URLS).split(",")]
    base_urls = [parse_base_url(url) for url in urls if url.strip()]
    return list({normalize_url(url): url for url in base_urls}.values())


def normalize_url(url: str) -> str:
    """Normalise `url` for comparison."""
    return url.replace("//localhost", "//127.0.0.1")


def parse_base_url(raw_url: str) -> str:
    url = raw_url.strip().rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    if not is_valid_url(url, "http", "https"):
        raise SetupError("OLLAMA_URL or MOEBUS_DISCOVER has an invalid URL. Write http(s)://HOST[:PORT].")
    return url


async def find_servers(urls: list[str]) -> list[DiscoveredServer]:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=PROBE_TIMEOUT_S)) as session:
        return list(filter(None, await asyncio.gather(*(_probe_server(session, url) for url in urls))))


async def _probe_server(session: aiohttp.ClientSession, url: str) -> DiscoveredServer | None:
    # llama.cpp and other servers also serve Ollama's listing, so check `owned_by` first.
    listed = await _fetch_listing(session, f"{url}/v1/models", "data", "id")
    kind = next((entry["owned_by"] for entry in listed or () if entry.get("owned_by") in SERVER_KINDS), None)
    if not kind and (tags := await _fetch_listing(session, f"{url}/api/tags", "models", "name")) is not None:
        cloud_suffixes = get_presets()["ollama"].cloud_suffixes
        local_tags = [tag for tag in tags if not tag.get("remote_host") and not tag["name"].endswith(cloud_suffixes)]
        return DiscoveredServer(
            "ollama", url, [tag["name"] for tag in local_tags if _is_chat_model(tag["name"], tag.get("details"))]
        )
    if listed is None:
        return None
    return DiscoveredServer(
        kind or "openai", f"{url}/v1", [entry["id"] for entry in listed if _is_chat_model(entry["id"])]
    )


def _is_chat_model(name: str, details: Any = None) -> bool:
    return not _NOT_FOR_CHAT.search(f"{name} {details.get('family') if isinstance(details, dict) else ''}")


async def _fetch_listing(
    session: aiohttp.ClientSession, url: str, list_key: str, name_key: str
) -> list[dict[str, Any]] | None:
    """Return None if the service at `url` is not a model server."""
    try:
        async with session.get(url, allow_redirects=False) as response:
            body: Any = await response.json()
        return [entry for entry in body[list_key] or () if isinstance(entry[name_key], str) and entry[name_key]]
    except aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError:
        return None
