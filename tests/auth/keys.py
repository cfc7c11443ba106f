ADMIN_KEY = "the-admin-key"
ADMIN_HEADERS = {"authorization": f"Bearer {ADMIN_KEY}"}


async def create_key_headers(gateway, owner="team-a", **settings):
    """Create an API key and return its request headers."""
    reply = await gateway.http.post("/v1/keys", json={"owner": owner, **settings}, headers=ADMIN_HEADERS)
    assert reply.status_code == 201, reply.text
    return {"x-api-key": reply.json()["secret"]}
