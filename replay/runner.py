"""Run a replay: rerun each selected request, compare it, and aggregate the results."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import IO

import orjson

from bus.events.requests import RequestCompleted
from bus.events.usage import BilledResult
from moebus.core.tasks import gather_or_cancel
from moebus.dialects.protocols import Json
from replay.call_cache import RecordedCallCache, ReplayPolicy
from replay.comparison import RunComparison, iterate_timings, summarize_run
from replay.quality import judge_preference
from replay.report.aggregation import ReportAggregator, serialize_comparison
from replay.report.store import REPORT_VERSION
from replay.rerun import ReplayOverrides, RerunResult, find_first_step, rerun_request
from replay.scoring.scorer import AnswerScorer
from replay.selection import RequestSource
from replay.thresholds import Threshold, evaluate_report
from stages.runtime.delivery_locks import POISON_MESSAGE_ERROR
from stages.runtime.publisher import TOO_LARGE_ERROR
from stages.runtime.services import Services

# These are caused by the client, a timeout or a crash, so a rerun cannot reproduce them.
ABORTED_ERROR_CODES = ("cancelled", "interrupted", "deadline_exceeded")
DEAD_LETTER_ERRORS = (POISON_MESSAGE_ERROR, TOO_LARGE_ERROR)


class ReplayRunner:
    def __init__(
        self,
        services: Services,
        source: RequestSource,
        overrides: ReplayOverrides,
        policy: ReplayPolicy,
        *,
        judge: bool = False,
        results: IO[bytes] | None = None,
    ) -> None:
        self._services = services
        self._source = source
        self._overrides = overrides
        self._policy = policy
        self._judge = services.registry.resolve_route("role:judge") if judge else None
        self._results = results
        self._aggregator = ReportAggregator()
        self._scorer = AnswerScorer()
        self._overrides_applied = False

    async def run(self, concurrency: int, thresholds: Sequence[Threshold] = ()) -> Json:
        """Return the report."""
        started = time.time()
        read_lock = asyncio.Lock()
        async with aclosing(self._scorer), aclosing(self._source.read_events()) as events:

            async def run_worker() -> None:
                while not self._policy.limiter.stop_reason:
                    async with read_lock:
                        recorded = await anext(events, None)
                    if recorded is None:
                        return
                    await self._compare_request(recorded)

            await gather_or_cancel(*(run_worker() for _ in range(concurrency)))
        return self._build_report(started, thresholds)

    async def _compare_request(self, recorded: BilledResult) -> None:
        aggregator, overrides, expected = self._aggregator, self._overrides, recorded.request.expected
        if recorded.error and (recorded.error.code in ABORTED_ERROR_CODES or recorded.error in DEAD_LETTER_ERRORS):
            return self._source.record_skip("cut_short")
        start = find_first_step(recorded, overrides, self._policy.live)
        if start is None and overrides.stage_only:
            return self._source.record_skip("no_stage")
        if start is None:  # the request ended before the changed stage
            aggregator.counts["untouched"] += 1
            unchanged = summarize_run(recorded.trace, recorded, expected, recorded.background_calls)
            return await self._add_comparison(RunComparison.from_event(recorded, unchanged, unchanged))
        self._overrides_applied = self._overrides_applied or overrides.applies_to(recorded.request)
        key = f"{recorded.key}:{recorded.request.received_at}"
        call_cache = RecordedCallCache(key, recorded.trace[start:], self._policy)
        replayed = await rerun_request(recorded, start, overrides, self._services, call_cache)
        trace = recorded.trace[: start + 1] if overrides.stage_only else recorded.trace
        background = [] if overrides.stage_only else recorded.background_calls
        baseline = summarize_run(trace, recorded if len(trace) == len(recorded.trace) else None, expected, background)
        final_event = replayed.event if isinstance(replayed.event, RequestCompleted) else None
        candidate = summarize_run(replayed.event.trace, final_event, expected, background)
        comparison = RunComparison.from_event(recorded, baseline, candidate)
        calls = [call for step in replayed.calls for call in step]
        estimated = any(call_source == "estimated" for call_source, _ in calls)
        if (comparison.has_changed or estimated) and not call_cache.has_missed:
            await self._judge_comparison(comparison, replayed, call_cache, estimated)
        aggregator.add_calls([*calls, *call_cache.take_calls()])
        if call_cache.has_missed or estimated:
            aggregator.counts["missed" if call_cache.has_missed else "estimated"] += 1
            return None
        aggregator.add_timings(iterate_timings(trace[start:], replayed.event.trace[start:], replayed.calls))
        return await self._add_comparison(comparison)

    async def _judge_comparison(
        self, comparison: RunComparison, replayed: RerunResult, call_cache: RecordedCallCache, estimated: bool
    ) -> None:
        if self._judge is None or (comparison.baseline.error and comparison.candidate.error):
            return
        if comparison.baseline.error or comparison.candidate.error:
            comparison.preference = float(comparison.candidate.error is None)
            return
        request, timeout = replayed.event.request, self._services.config.request_timeout_s
        recorder = self._services.create_recorder(request.caller, time.time() + timeout, call_cache)
        try:
            async with asyncio.timeout(timeout):
                score = await judge_preference(
                    recorder, self._judge, request.chat, comparison.baseline.text, comparison.candidate.text
                )
        except TimeoutError:
            score = None
        comparison.preference = score
        self._aggregator.counts["unjudged"] += score is None and not estimated and not call_cache.has_missed

    async def _add_comparison(self, comparison: RunComparison) -> None:
        await comparison.score_answers(self._scorer)
        self._aggregator.add(comparison)
        if self._results:
            self._results.write(orjson.dumps(serialize_comparison(comparison), option=orjson.OPT_APPEND_NEWLINE))

    def _build_report(self, started: float, thresholds: Sequence[Threshold]) -> Json:
        source, policy, summary = self._source, self._policy, self._aggregator.summarize()
        report: Json = {
            "version": REPORT_VERSION,
            "created_at": started,
            "seconds": time.time() - started,
            "mode": policy.mode,
            "from_stage": self._overrides.from_stage,
            "only": self._overrides.stage_only,
            "stopped": policy.limiter.stop_reason,
            "change_unused": bool(self._overrides.template or self._overrides.model) and not self._overrides_applied,
            **summary,
            "requests": {"selected": source.selected_count, **summary["requests"]},
            "skipped": dict(source.skipped),
            "notes": source.notes,
        }
        return report | evaluate_report(report, thresholds)
