"""The lifetime of the request index."""

import pytest

from moebus.core.errors import MoebusError
from tests.support import pipeline_config, running


@pytest.mark.parametrize("is_opened", [False, True])
async def test_query_after_shutdown_raises_and_does_not_open_database(tmp_path, upstream, is_opened):
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream), stages=()) as gateway:
        request_index = gateway.edge.request_index
        if is_opened:
            assert await request_index.fetch_rows("SELECT 1 AS value") == [{"value": 1}]
    with pytest.raises(MoebusError, match="request index is closed"):
        await request_index.fetch_rows("SELECT 1")
    assert (gateway.options.data_dir / "requests.db").exists() == is_opened
