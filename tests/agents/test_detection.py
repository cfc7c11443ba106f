"""Recall and false-positive rate of premature stop detection. `pytest -s` prints the counts."""

from pathlib import Path

import pytest
import yaml

from tests.agents.support import CHAT_PATH, build_agent_request
from tests.support.pipeline_config import respond_in_sequence
from tests.support.scripted import MockResponse


@pytest.mark.parametrize("split", ["dev", "test"])
async def test_premature_stop_detection_meets_recall_and_false_positive_limits(gateway, upstream, split):
    samples = yaml.safe_load((Path(__file__).parent / f"endings_{split}.yaml").read_text())

    async def is_detected(text):
        upstream.script, upstream.requests = (
            respond_in_sequence(text, MockResponse(calls=[("read", {"path": "a"})])),
            [],
        )
        (choice,) = (await gateway.http.post(CHAT_PATH, json=build_agent_request())).json()["choices"]
        return choice["finish_reason"] == "tool_calls" or len(upstream.requests) > 1

    retried = [text for text in samples["ordinary"] if await is_detected(text)]
    missed = [text for text in samples["broken"] if not await is_detected(text)]
    ordinary_count, broken_count = len(samples["ordinary"]), len(samples["broken"])
    print(
        f"\n{split}: {len(retried)} of {ordinary_count} ordinary retried, "
        f"{broken_count - len(missed)} of {broken_count} broken caught"
    )
    print(*map(repr, retried + missed), sep="\n")
    assert len(retried) < 0.02 * ordinary_count
    assert len(missed) < 0.1 * broken_count
