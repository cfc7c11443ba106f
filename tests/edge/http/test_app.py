"""The application's lifespan, and the log format."""

import json
import subprocess
import sys

import pytest

from edge.http.app import EDGE_ROUTES, STAGE_ROUTES, create_app
from tests.support import pipeline_config
from tests.support.running import build_clean_environment, write_config

LOGGING_SCRIPT = """
import logging, structlog
from moebus.telemetry.logging import configure_logs
configure_logs("info")
with structlog.contextvars.bound_contextvars(request_id="r1"):
    structlog.get_logger().info("own line")
    for attempt in range(3):
        logging.getLogger("library").warning("attempt %d", attempt)
"""


@pytest.mark.parametrize(
    ("routes", "expected"),
    [((), set()), (STAGE_ROUTES, {"authenticator"}), (EDGE_ROUTES, {"authenticator", "pipeline_client"})],
)
async def test_lifespan_builds_only_the_components_that_its_routes_need(tmp_path, upstream, routes, expected):
    app = create_app(
        write_config(tmp_path, pipeline_config.build_config(upstream)), tmp_path / "data", ["judge"], routes
    )
    async with app.router.lifespan_context(app):
        assert vars(app.state.edge).keys() & {"authenticator", "pipeline_client", "dead_letters", "monitor"} == expected


def test_library_logs_share_the_format_and_context_and_are_rate_limited():
    command = [sys.executable, "-c", LOGGING_SCRIPT]
    output = subprocess.run(command, env=build_clean_environment(), capture_output=True, text=True, timeout=60).stderr
    lines = [json.loads(line) for line in output.splitlines()]
    assert [(line["event"], line["level"], line["request_id"], line.get("logger")) for line in lines] == [
        ("own line", "info", "r1", None),
        ("attempt 0", "warning", "r1", "library"),
    ]
