"""A prompt may be 32 MiB and garbage collection is infrequent, so no reference cycle may retain a prompt."""

import gc

import pytest

from moebus.core.chat import Text
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

RESPONSES = {
    "answered": MockResponse("One two three"),
    "refused": MockResponse(status=400),
    "failed": MockResponse(status=500),
    "broken": MockResponse("One two three", disconnect_after=3),
}


@pytest.fixture
def collect_cycles():
    """A function that returns the objects that the test left in unreachable reference cycles."""

    def collect():
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect(0)
        return gc.garbage

    gc.collect(0)
    gc.disable()
    yield collect
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()


@pytest.mark.parametrize(("model", "topic"), [("general@lab", "direct.done"), ("solo", "judge.done")])
@pytest.mark.parametrize("outcome", RESPONSES)
async def test_finished_request_leaves_no_cycle_with_prompt(gateway, upstream, collect_cycles, outcome, model, topic):
    upstream.script = lambda request: RESPONSES[outcome]
    for stream in (True, False):
        await gateway.http.post(
            "/v1/chat/completions", json=pipeline_config.build_chat_body(f"Is it {stream}?", model, stream=stream)
        )
    await wait_until(lambda: gateway.read_events(topic))
    assert [item for item in collect_cycles() if type(item) is Text] == []
