"""Search the web for a request, and format the sources that its answer cites."""

import re
from functools import partial
from itertools import chain, zip_longest

from bus.events.decisions import Plan, SearchSource
from bus.events.requests import Event
from moebus.config.pipeline import SearchSettings
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.core.text import truncate_middle
from moebus.tools.web_search import SearchHit
from stages.runtime.context import StageContext

MAX_QUERIES = 3
MAX_QUERY_CHARS = 250
MAX_CODE_BLOCKS = 1000  # text after this many blocks is treated as code
MAX_SOURCES = 10  # per round
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.?!？。])\s+|\n+")
_CITATION = re.compile(r"\[(\d{1,3}(?:, ?\d{1,3})*)\]")
_MARKUP = re.compile(r"[\\\[\]<>`*]")


def can_search(event: Event, settings: SearchSettings | None) -> bool:
    return settings is not None and event.template.enable_web_research and not event.request.caller.local_only


def build_search_query(question: str) -> str:
    """For a long message, return its last question, or else its first sentence. Code blocks are never sent."""
    if len(question) <= MAX_QUERY_CHARS and "```" not in question:
        return question
    prose = truncate_middle("\n".join(question.split("```", 2 * MAX_CODE_BLOCKS - 1)[::2]), 4000)
    sentences = [sentence for sentence in _SENTENCE_END.split(prose) if sentence.strip()]
    return next(
        (candidate for candidate in reversed(sentences) if candidate.rstrip().endswith(("?", "？"))),
        next(iter(sentences), ""),
    )


async def search_web(event: Event, context: StageContext, requested: list[str]) -> tuple[list[str], list[SearchSource]]:
    """Return the queries and sources that no earlier round had. A failed search returns no results."""

    async def run_query(query: str) -> list[SearchHit]:
        context.send_progress(f"Searching the web for: {query}")
        execute = partial(context.services.toolbox.search_web, query)
        try:
            return list(await context.recorder.fetch("search", "search", query, execute))
        except MoebusError as error:
            context.send_progress(str(error))
            return []

    plans = event.get_decisions(Plan)
    previous = {"", *(query for plan in plans for query in plan.searches)}
    queries = [
        normalized
        for normalized in dict.fromkeys(" ".join(text[:MAX_QUERY_CHARS].split()) for text in requested)
        if normalized not in previous
    ]
    seen = {source.url or source.text for plan in plans for source in plan.sources}
    sources: list[SearchSource] = []
    for hit in chain.from_iterable(zip_longest(*await gather_or_cancel(*map(run_query, queries)))):
        if hit and (page_key := hit["url"] or hit["text"]) not in seen and len(sources) < MAX_SOURCES:
            seen.add(page_key)
            sources.append(SearchSource(len(seen), hit["title"], hit["url"], hit["text"]))
    return queries, sources


def format_sources(event: Event, answer: str) -> str:
    """Return the answer's footer: the cited sources, or all of them if none is cited and `judge_prompt` is unset."""
    if not (sources := [source for plan in event.get_decisions(Plan) for source in plan.sources]):
        return ""
    numbers = {int(number) for group in _CITATION.findall(_CODE.sub("", answer)) for number in group.split(",")}
    cited = [source for source in sources if source.number in numbers]
    if not cited and event.template.judge_prompt:
        return ""
    lines = ["\n\nSources:" if cited else "\n\nSearch results consulted:"]
    for source in cited or sources:
        title = _MARKUP.sub(r"\\\g<0>", source.title)  # so that Markdown does not render it as a link or an image
        lines.append(f"- [{source.number}] {title} {source.url and f'<{source.url}>'}".rstrip())
    return "\n".join(lines)
