"""API key management, and the caller's principal."""

from pydantic import Field
from starlette.responses import Response

from edge.http.request import RequestContext
from edge.http.routing import (
    UNREADABLE_ROW,
    Routes,
    Version,
    build_json_response,
    define_list,
    define_object,
    respond_with_etag,
)
from moebus.auth.api_keys import ApiKey, KeySettings
from moebus.core.errors import build_field_error
from moebus.dialects.protocols import Json

routes = Routes()

IGNORED_DESCRIPTION = "Ignored, so that a listed key can be sent back as it is."
AMOUNT = define_object("Amount", tokens=int, usd=float)
USAGE = define_object("KeyUsage", day=AMOUNT, month=AMOUNT)
KEY = define_object("Key", KeySettings, id=str, created_at=float, version=str, usage=USAGE)
KEYS = define_object("Keys", data=define_list(KEY), unreadable=define_list(UNREADABLE_ROW))
CREATED_KEY = define_object("CreatedKey", KEY, secret=str)


class NewKey(KeySettings):
    version: Version = Field(None, description=IGNORED_DESCRIPTION)


class KeyEdit(KeySettings):
    version: Version = None
    id: str | None = Field(None, description=IGNORED_DESCRIPTION)
    created_at: float | None = Field(None, description=IGNORED_DESCRIPTION)
    usage: dict[str, dict[str, float]] | None = Field(None, description=IGNORED_DESCRIPTION)


async def _describe_key(http_context: RequestContext, key: ApiKey, version: str) -> Json:
    account = await http_context.services.budgets.get_account(key.id)
    usage = {"day": account.day, "month": account.month}
    return key.model_dump(exclude={"secret_hash"}) | {"version": version, "usage": usage}


async def _parse_settings[S: KeySettings](http_context: RequestContext, model: type[S]) -> S:
    settings = await http_context.parse_body(model)
    if settings.profile and not http_context.services.profiles.get(settings.profile, settings.owner):
        raise build_field_error("profile", f"there is no profile '{settings.profile}'")
    return settings


@routes("GET", "/v1/me", response=define_object("Me", owner=str, admin=bool, has_keys=bool, key=KEY | None))
async def get_principal(http_context: RequestContext) -> Json:
    """Get the caller's owner and admin flag, with the limits and usage of their key."""
    principal = http_context.principal
    key = principal.key and await _describe_key(
        http_context, principal.key, http_context.services.keys.get_version(principal.key)
    )
    return {
        "owner": principal.owner,
        "admin": principal.admin,
        "has_keys": http_context.edge.authenticator.has_keys,
        "key": key,
    }


@routes("GET", "/v1/keys", access="admin", response=KEYS)
async def list_keys(http_context: RequestContext) -> Json:
    """List the keys, with their usage, and the stored keys that are refused as unreadable."""
    keys = http_context.services.keys
    versioned_keys = [(key, keys.get_version(key)) for key in await keys.list_keys()]
    return {
        "data": [await _describe_key(http_context, key, version) for key, version in versioned_keys],
        "unreadable": [{"name": key_id, "error": error} for key_id, error in keys.list_unreadable().items()],
    }


@routes("POST", "/v1/keys", access="admin", body=NewKey, response=CREATED_KEY, statuses=(201,))
async def create_key(http_context: RequestContext) -> Response:
    """Create a key. Only this response contains its secret."""
    keys = http_context.services.keys
    key, secret = await keys.create_key(await _parse_settings(http_context, NewKey))
    key_info = await _describe_key(http_context, key, keys.get_version(key))
    await (
        http_context.edge.authenticator.lock.sync_markers()
    )  # now, since a command's private server exits after this request
    return build_json_response(key_info | {"secret": secret}, 201, {"cache-control": "no-store"})


@routes("PUT", "/v1/keys/{id}", access="admin", body=KeyEdit, response=KEY)
async def update_key(http_context: RequestContext) -> Response:
    """Change a key's settings. A stale `version` gets 409.

    An omitted field keeps its value, except `admin`, which becomes false. Send null to remove a limit.
    """
    edit = await _parse_settings(http_context, KeyEdit)
    precondition = http_context.read_precondition(edit.version)
    key, version = await http_context.services.keys.update_key(
        http_context.request.path_params["id"], edit, precondition
    )
    return respond_with_etag(await _describe_key(http_context, key, version), version)


@routes("DELETE", "/v1/keys/{id}", access="admin", response=define_object("RevokedKey", id=str, revoked=bool))
async def revoke_key(http_context: RequestContext) -> Json:
    """Revoke a key. Its open requests and jobs fail at their next model call. A stale `If-Match` gets 409."""
    await http_context.services.keys.revoke_key(
        key_id := http_context.request.path_params["id"], http_context.read_precondition()
    )
    return {"id": key_id, "revoked": True}
