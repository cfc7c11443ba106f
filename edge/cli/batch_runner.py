"""Run the lines of a JSONL file as jobs, with bounded concurrency."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import orjson

from bus.events.requests import Result
from edge.cli.batch_results import BatchResults
from moebus.core.chat import ChatRequest
from moebus.core.digest import digest
from moebus.core.errors import ErrorInfo, MoebusError, SetupError, build_field_error
from moebus.core.retry import RetryPolicy
from moebus.core.tasks import gather_or_cancel
from moebus.dialects.openai_chat.render_response import write_error, write_reply
from moebus.dialects.protocols import Json
from stages.runtime.jobs.schema import check_size, compute_fingerprint, parse_job

CHAT_PATH = "/v1/chat/completions"
WAIT_QUERY = {"wait": "60"}
OUTAGE_TIMEOUT_S = 120.0
RETRY_POLICY = RetryPolicy(0.5)
RESUME_HINT = "Run the command again to resume."


@dataclass(slots=True)
class BatchLine:
    number: int
    fingerprint: str  # stays the same when other lines are added, removed or changed
    document: Json  # the parsed line, unmodified
    job: Json | ErrorInfo
    is_duplicate: bool  # an earlier line has the same request, ignoring ids


def read_lines(path: Path, model: str) -> Iterator[BatchLine]:
    occurrences: Counter[str] = Counter()
    fingerprints: set[str] = set()
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not (text := text.removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            if not occurrences and (text.startswith(b"[") or text == b"{"):
                raise SetupError(f"{path} is JSON, not JSONL. Write one job a line, with no brackets around them.")
            document: Json = {}
            job: Json | ErrorInfo
            try:
                document = parse_job(text)
                check_size(text)  # the server would close the connection on a much larger body
                job = {"model": model} | _extract_job(document) | {"stream": False}
                job_fingerprint = compute_fingerprint(job)
                content = digest(job_fingerprint, job.get("id"), job.get("owner"), document.get("custom_id"))
            except MoebusError as error:
                job, content, job_fingerprint = error.info, "", ""
            occurrences[content] += 1
            yield BatchLine(
                number, digest(content, occurrences[content])[:20], document, job, job_fingerprint in fingerprints
            )
            fingerprints.add(job_fingerprint)


def _extract_job(document: Json) -> Json:
    if "custom_id" not in document:
        return document
    if document.get("url", CHAT_PATH) != CHAT_PATH:
        raise build_field_error("url", f"a job is a request to {CHAT_PATH}")
    if not isinstance(body := document.get("body"), dict):
        raise build_field_error("body", "a batch line has its request here, as an object")
    return body


class BatchRunner:
    def __init__(self, url: str, headers: dict[str, str], results: BatchResults) -> None:
        self._url = url
        self._headers = headers
        self._results = results

    async def run(self, lines: Iterator[BatchLine], concurrency: int) -> None:
        async def run_worker(session: aiohttp.ClientSession) -> None:
            for line in lines:
                if line.fingerprint not in self._results.completed:
                    await self._run_line(session, line)

        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(
            self._url, connector=connector, headers=self._headers, timeout=timeout
        ) as http:
            try:
                await gather_or_cancel(*(run_worker(http) for _ in range(concurrency)))
            except aiohttp.ClientError as error:
                raise SetupError(f"Lost the connection to {self._url}: {error}. {RESUME_HINT}") from None

    async def _run_line(self, session: aiohttp.ClientSession, line: BatchLine) -> None:
        # A `custom_id` is unique only within its file, so it cannot be the job's id.
        job_id = line.document.get("id")
        job_id = (
            f"{self._results.run_id}-{line.fingerprint}" if job_id is None or "custom_id" in line.document else job_id
        )
        if isinstance(line.job, ErrorInfo):
            status, result = line.job.status, write_error(line.job)
        else:
            body = orjson.dumps(line.job | {"id": job_id})
            headers = {"cache-control": "no-cache"} if line.is_duplicate else None  # equal lines are separate samples
            status, result = await _request_with_retry(session, "POST", "/v1/jobs", WAIT_QUERY, body, headers)
        while result.get("status") in ("queued", "running"):
            path = f"/v1/jobs/{quote(result['id'], safe='')}"
            status, result = await _request_with_retry(session, "GET", path, WAIT_QUERY | {"owner": result["owner"]})
        if "status" not in result:
            result = {"id": job_id, "status": "error", "answer": None, **result}
        output = _build_batch_output(line, status, result) if "custom_id" in line.document else result
        self._results.add(output, line.number, line.fingerprint, result["error"] and result["error"]["message"])


async def _request_with_retry(
    session: aiohttp.ClientSession,
    method: str,
    path: str,
    query: dict[str, str],
    body: bytes | None = None,
    headers: dict[str, str] | None = None,
) -> tuple[int, Any]:
    deadline, attempt = time.monotonic() + OUTAGE_TIMEOUT_S, 0
    while True:
        async with session.request(method, path, params=query, data=body, headers=headers) as response:
            payload = orjson.loads(await response.read())
        if response.status not in (401, 429, 503):
            return response.status, payload
        if response.status == 401 or time.monotonic() > deadline:
            raise SetupError(f"{payload['error']['message']} {RESUME_HINT}")
        await RETRY_POLICY.back_off(attempt := attempt + 1, int(response.headers.get("retry-after", 0)))


def _build_batch_output(line: BatchLine, status: int, job_result: Json) -> Json:
    body = {"error": job_result["error"]}
    if status == 200 and isinstance(line.job, dict):
        result = Result.model_validate(job_result)
        if result.error:
            status, body = result.error.status, write_error(result.error)
        else:
            body = write_reply(result.to_reply(), ChatRequest([], line.job["model"]), result.id)
    response = {"status_code": status, "request_id": job_result["id"], "body": body}
    error = job_result["error"] and {name: job_result["error"][name] for name in ("code", "message")}
    return {"id": job_result["id"], "custom_id": line.document["custom_id"], "response": response, "error": error}
