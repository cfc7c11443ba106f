"""Generate traffic, and run the replay commands on it in the test process."""

import asyncio
import io
import json
from contextlib import redirect_stdout
from dataclasses import dataclass, replace

from structlog.testing import capture_logs

from bus.topics import FINISHED
from edge.cli.commands.replay import replay_requests as replay_command
from tests.memory.support import TUNING
from tests.support import pipeline_config
from tests.support.running import wait_until, write_config


@dataclass
class CommandResult:
    code: int
    output: str


async def invoke_command(command, options, *arguments):
    context = command.make_context(command.name, list(map(str, arguments)))
    parameters = context.params
    del parameters["config"], parameters["data_dir"]
    output, code = io.TextIOWrapper(io.BytesIO(), write_through=True), 0
    with context, redirect_stdout(output), capture_logs():
        try:
            await command.callback.__wrapped__(options, **parameters)
        except SystemExit as system_exit:
            code = system_exit.code
    return CommandResult(code, output.buffer.getvalue().decode())


async def run_replay(options, *arguments, code=0):
    """Run `moebus replay`, assert exit status `code`, and return the JSON report."""
    result = await invoke_command(replay_command, options, "--json", *arguments)
    assert result.code == code, result.output
    return json.loads(result.output)


def with_config(options, config):
    config = {"tuning": TUNING} | config
    return replace(options, config_file=write_config(options.data_dir.parent / "candidate", config))


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


async def send_requests(gateway, bodies, path="/v1/chat/completions"):
    """Return the responses once every request is in the log."""
    initial_count, semaphore = await count_logged(gateway), asyncio.Semaphore(16)

    async def post_body(body):
        async with semaphore:
            return await gateway.http.post(path, json=body)

    async def is_fully_logged():
        return await count_logged(gateway) >= initial_count + len(bodies)

    responses = await asyncio.gather(*map(post_body, bodies))
    await wait_until(is_fully_logged)
    return responses


async def count_logged(gateway):
    ranges = [await gateway.edge.log.get_ranges(topic) for topic in FINISHED]
    return sum(offset_range.count for topic in ranges for offset_range in topic)


def build_questions(count, model="team", **fields):
    return [
        pipeline_config.build_chat_body(f"{pipeline_config.TWO_PART_QUESTION} Number {n}.", model, **fields)
        for n in range(count)
    ]


def count_live_calls(report):
    """Return the number of live (not reused) calls by purpose."""
    return {purpose: calls["live"] for purpose, calls in report["calls_by_purpose"].items() if calls["live"]}
