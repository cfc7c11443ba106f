"""Select the expert for a single-topic request from its embedding, which saves the planner call."""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from moebus.classification.heuristics import has_multiple_parts
from moebus.config.template import CATEGORIES, TOOL_AGENT, Template
from moebus.core.calls import Call
from moebus.core.digest import digest
from moebus.core.errors import MoebusError
from moebus.core.tasks import cancel_tasks
from moebus.local_stack.downloads import get_cache_dir
from moebus.providers.local_embedder import MAX_CHARS, MODEL, WEIGHTS, LocalEmbedder
from moebus.providers.recorder import CallRecorder, compute_fetch_id

if TYPE_CHECKING:
    from moebus.classification.topic_model import TopicModel
    from moebus.providers.local_embedder import Vectors

log = structlog.get_logger()

EXAMPLES_DIRECTORY = Path(__file__).with_name("examples")  # one file per topic, one prompt per line
MIN_PROBABILITY = 0.65
MAX_MODELS = 256

Examples = dict[str, list[str]]  # expert name to the template's example prompts


@dataclass(slots=True, frozen=True)
class TopicPrediction:
    category: str | None = None  # None: the planner decides
    probability: float | None = None  # of the top expert, even below MIN_PROBABILITY; None if skipped or not ready


class TopicClassifier:
    """Fits its models in the background. Requests wait for a model up to `wait_s`, then fall back to the planner."""

    def __init__(self, embedder: LocalEmbedder, wait_s: float | None) -> None:
        """With `wait_s` None, as in a replay, every request waits until the model is ready."""
        self._wait_s = wait_s
        self._embedder = embedder
        self._built_in: dict[str, Vectors] = {}
        self._load_lock = asyncio.Lock()
        self._models: OrderedDict[str, asyncio.Task[TopicModel | None]] = OrderedDict()
        self._wait_deadline = 0.0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await cancel_tasks(self._models.values())

    def warm_up(self, template: Template) -> bool:
        """Start fitting the model for `template`, and return whether fitting has finished."""
        examples = len(template.experts) > 1 and not template.planner_prompt and _get_examples(template)
        return bool(examples and self._get_fit_task(digest(examples), examples).done())

    async def wait_until_ready(self, template: Template) -> bool:
        """Wait until the model for `template` is fitted, and return whether it is usable."""
        examples = _get_examples(template)
        return bool(examples and await asyncio.shield(self._get_fit_task(digest(examples), examples)))

    async def precompute_topic(self, recorder: CallRecorder, template: Template, question: str) -> None:
        """If the cache lookup embedded `question`, classify now so the plan stage need not embed it again."""
        if self._embedder.is_cached(question) and self.warm_up(template):
            await self.predict_topic(recorder, template, question)

    async def predict_topic(
        self, recorder: CallRecorder, template: Template, question: str, calls: Sequence[Call] = ()
    ) -> TopicPrediction:
        """The result is recorded, so a replay makes the same decision even if the model was not ready originally."""
        # The embedding of a longer question would represent only its first MAX_CHARS.
        if not question.strip() or len(question) > MAX_CHARS or has_multiple_parts(question):
            return TopicPrediction()
        if not (examples := _get_examples(template)):
            return TopicPrediction()
        key = digest(examples)

        async def predict() -> list[object]:
            task, wait = self._get_fit_task(key, examples), self._wait_s is None
            if not task.done():
                await asyncio.wait([task], timeout=None if wait else max(self._wait_deadline - time.monotonic(), 0))
            model = task.result() if task.done() else None
            embed = self._embedder.embed_query if wait else self._embedder.embed_if_ready
            if model is None or (vector := await embed(question)) is None:
                return [None, None]
            return list(model.predict_expert(vector))

        arguments = [key, question]
        precomputed = {call.id: call.value for call in calls}.get(compute_fetch_id("memory", "classifier", arguments))
        try:
            category, probability = precomputed or await recorder.fetch("memory", "classifier", arguments, predict)
        except MoebusError:
            return TopicPrediction()
        return TopicPrediction(category if category and probability >= MIN_PROBABILITY else None, probability)

    def _get_fit_task(self, key: str, examples: Examples) -> asyncio.Task[TopicModel | None]:
        task = self._models.get(key)
        # Requests wait for the first model, and for any new one once the embedder is known to work.
        if not self._models or (task is None and self._built_in):
            self._wait_deadline = time.monotonic() + (self._wait_s or 0)
        if task is None or (task.done() and task.result() is None):
            task = self._models[key] = asyncio.create_task(self._fit_model(examples))
        self._models.move_to_end(key)
        # Evicting an unfinished task would leave it running with no reference to cancel it.
        if len(self._models) > MAX_MODELS and next(iter(self._models.values())).done():
            self._models.popitem(last=False)
        return task

    async def _fit_model(self, examples: Examples) -> TopicModel | None:
        try:
            custom = {name: await self._embedder.embed(texts) for name, texts in examples.items()}
            async with self._load_lock:
                if not self._built_in:
                    paths = sorted(EXAMPLES_DIRECTORY.glob("*.txt"))
                    self._built_in = {path.stem: await self._load_vectors(path) for path in paths}
        except MoebusError:  # the embedder has logged the cause
            return None
        from moebus.classification.topic_model import fit_model

        return await asyncio.to_thread(fit_model, self._built_in, custom)

    async def _load_vectors(self, source: Path) -> Vectors:
        """Cached on disk, since embedding takes seconds. A template's examples are private, and are never cached."""
        import numpy

        texts = (await asyncio.to_thread(source.read_text, "utf-8")).splitlines()
        path = get_cache_dir() / "classifier" / f"{source.stem}.{digest(MODEL, WEIGHTS, texts)}.npy"
        with suppress(OSError, ValueError, EOFError):
            return numpy.load(path)  # type: ignore[no-any-return]
        vectors = await self._embedder.embed(texts)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for outdated in path.parent.glob(f"{source.stem}.*"):
                outdated.unlink(missing_ok=True)
            numpy.save(temp_path := path.with_suffix(f".{os.getpid()}.npy"), vectors)
            temp_path.replace(path)
        except OSError as error:
            log.debug("classifier vector cache write failed", error=repr(error))
        return vectors


def _get_examples(template: Template) -> Examples:
    """Empty if a custom expert has no examples, since any request might belong to that expert."""
    examples = {name: expert.examples for name, expert in template.experts.items() if name != TOOL_AGENT}
    return examples if all(texts or name in CATEGORIES for name, texts in examples.items()) else {}
