import gzip
import json
from compression import zstd

import pytest

from tests.support.pipeline_config import build_chat_body


async def post_encoded(gateway, body, encoding):
    return await gateway.http.post("/v1/chat/completions", content=bytes(body), headers={"content-encoding": encoding})


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
async def test_compressed_body_is_read_up_to_limit(gateway, upstream, encoding):
    compress = {"gzip": gzip, "zstd": zstd}[encoding].compress
    assert (
        await post_encoded(gateway, compress(json.dumps(build_chat_body("Grüezi", "general@lab")).encode()), encoding)
    ).is_success
    assert "Grüezi" in upstream.requests[0].text
    document = json.dumps(build_chat_body("Two frames", "general@lab")).encode()
    assert (await post_encoded(gateway, compress(document[:9]) + compress(document[9:]), encoding)).is_success
    for body in (compress(b" " * 2**26), b"not compressed", compress(document)[:-5]):
        reply = await post_encoded(gateway, body, encoding)
        assert (reply.status_code, f"not valid {encoding}, or over 32 MiB" in reply.text) == (400, True)


async def test_unsupported_encoding_error_names_header(gateway):
    assert (await post_encoded(gateway, b"{}", "br")).json()["error"]["param"] == "Content-Encoding"
