import pytest

from tests.stages.pipeline.support import PipelineHarness
from tests.support import pipeline_config


@pytest.fixture
def start_pipeline(start_gateway, upstream):
    """`await start_pipeline(template, replies_by_model, **settings)` serves one template with the cache disabled."""

    async def start_harness(template, replies=None, **settings):
        upstream.script = pipeline_config.build_script(**replies or {})
        return PipelineHarness(
            await start_gateway(templates={"team": template | {"enable_cache": False}}, **settings), upstream
        )

    return start_harness


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
