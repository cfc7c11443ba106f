"""Web search through SearXNG. Only its snippets are used, so moebus never fetches a URL from a result."""

import re
from typing import Any, TypedDict

import aiohttp
import orjson

from moebus.config.pipeline import SearchSettings
from moebus.core.errors import MoebusError

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_QUERY_CHARS = 500
MAX_TITLE_CHARS = 150
MAX_SNIPPET_CHARS = 1000
_HTTP_URL = re.compile(r"https?://[^\s<>\"]{1,1000}")
# SearXNG parses these prefixes as operators that select engines, redirect, or set a language or timeout.
_OPERATOR = re.compile(r"(?<!\S)[!?:<]+")


class SearchHit(TypedDict):
    title: str
    url: str
    text: str


async def search_searxng(session: aiohttp.ClientSession, settings: SearchSettings, query: str) -> list[SearchHit]:
    url = settings.url.rstrip("/").removesuffix("/search") + "/search"
    if not (words := _OPERATOR.sub("", query[:MAX_QUERY_CHARS]).strip()):
        return []
    params = {"q": words, "format": "json"}
    timeout = aiohttp.ClientTimeout(total=settings.timeout_s)
    try:
        async with session.get(url, params=params, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                hint = " Add json to search.formats in its settings." if response.status == 403 else ""
                raise MoebusError("unavailable", f"SearXNG answered HTTP {response.status}.{hint}")
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise MoebusError("unavailable", "SearXNG's reply is too large.")
        return _parse_hits(orjson.loads(body))[: settings.results]
    except TimeoutError:
        raise MoebusError("unavailable", f"SearXNG did not answer in {settings.timeout_s:g} s.") from None
    except aiohttp.ClientError as error:
        raise MoebusError("unavailable", f"SearXNG could not be reached ({type(error).__name__}).") from None
    except ValueError, LookupError, TypeError, AttributeError:
        raise MoebusError("unavailable", "The reply is not SearXNG's JSON. Check search.url.") from None


def _parse_hits(reply: dict[str, Any]) -> list[SearchHit]:
    # An encyclopaedia's summary comes as an infobox.
    infoboxes = [{**box, "title": box.get("infobox"), "url": box.get("id")} for box in reply.get("infoboxes") or []]
    results = [*(box for box in infoboxes[:1] if box.get("content")), *reply["results"]]
    hits = [hit for hit in map(_parse_hit, results) if hit["title"] or hit["text"]]
    if not hits and reply.get("unresponsive_engines"):
        raise MoebusError("unavailable", "SearXNG found nothing, and some of its engines did not answer.")
    return hits


def _parse_hit(result: dict[str, Any]) -> SearchHit:
    title, text = (" ".join(str(result.get(key) or "").split()) for key in ("title", "content"))
    url = str(result.get("url"))
    url = url if _HTTP_URL.fullmatch(url) else ""
    return SearchHit(title=title[:MAX_TITLE_CHARS], url=url, text=text[:MAX_SNIPPET_CHARS])
