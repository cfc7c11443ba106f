from tests.memory.support import API_PATHS, HARBOUR_FACT, HARBOUR_QUESTION, PARAPHRASES, build_body, build_settings
from tests.support.running import wait_until

BACKGROUND_MODELS = {"learner", "verifier", "scorer", "critic"}


async def test_background_calls_of_local_only_key_use_no_hosted_model(start_memory_gateway, upstream):
    """The unrestricted key is the control: it shows that each background call otherwise uses a hosted model."""
    admin = await start_memory_gateway(
        cache={"semantic": True},
        endpoints={"lab": upstream.endpoint(), "far": upstream.endpoint(local=False)},
        models=[model | {"model": model["model"].replace("@lab", "@far")} for model in build_settings()["models"]],
        profiles={"agent": {"tool_model": "general", "tool_endpoint": "lab", "agent_ingest": True}},
    )
    admin = admin.with_headers(x_api_key=admin.gateway.edge.authenticator.local_token)
    await admin.request_json("PUT", "/v1/endings/classifier", json={"model": "critic@far"})

    async def get_models_called(owner, local_only):
        key = await admin.request_json("POST", "/v1/keys", json={"owner": owner, "local_only": local_only})
        client = admin.with_headers(x_api_key=key["secret"])
        for question in PARAPHRASES[0]:
            await client.send_chat(question, "cache")
        await client.ingest_document("notes.txt", HARBOUR_FACT)
        await client.post(API_PATHS[0], build_body(API_PATHS[0], HARBOUR_QUESTION, "agent", tools=True, user="ann"))

        async def is_sample_classified():
            return any(sample["reasoning"] for sample in (await client.request_json("GET", "/v1/endings"))["data"])

        await wait_until(is_sample_classified)
        return set(upstream.models_called)

    assert await get_models_called("ann", True) == {"general"}
    assert await get_models_called("bo", False) == {"general", *BACKGROUND_MODELS}
