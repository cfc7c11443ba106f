"""Roles: the models that each role selects, and run-time overrides."""

from edge.http.inference import get_access_policy
from edge.http.request import RequestContext
from edge.http.routing import DELETED_SCHEMA, UNREADABLE_ROW, Routes, define_list, define_object
from moebus.config.providers import RoleSpec
from moebus.core.errors import MoebusError
from moebus.dialects.protocols import Json
from moebus.providers.targets import Target

routes = Routes()

ROLE = define_object("Role", name=str, tier=str, tags=list[str], source=str, models=list[str])
MODEL = define_object("RoleModel", name=str, tier=str, tags=list[str], local=bool)
ROLES = define_object(
    "Roles", roles=define_list(ROLE), models=define_list(MODEL), unreadable=define_list(UNREADABLE_ROW)
)


@routes("GET", "/v1/roles", response=ROLES)
async def list_roles(http_context: RequestContext) -> Json:
    """List the roles with the models that each selects, best first, and all candidate models."""
    registry = http_context.services.registry
    models = [
        {"name": target.name, "tier": target.spec.tier, "tags": target.spec.tags, "local": target.local}
        for target in registry.listed.values()
        if _is_visible(http_context, target)
    ]
    errors = registry.live_roles.unreadable if http_context.principal.admin else {}
    unreadable = [{"name": name, "error": error} for name, error in errors.items()]
    return {
        "roles": [_describe_role(http_context, name) for name in registry.get_roles()],
        "models": models,
        "unreadable": unreadable,
    }


@routes("PUT", "/v1/roles/{name}", access="admin", body=RoleSpec, response=ROLE)
async def save_role(http_context: RequestContext) -> Json:
    """Create a role, or override one. Every process applies it within seconds."""
    name = http_context.request.path_params["name"]
    await http_context.services.registry.set_role(name, await http_context.parse_body(RoleSpec))
    return _describe_role(http_context, name)


@routes("DELETE", "/v1/roles/{name}", access="admin", response=DELETED_SCHEMA)
async def reset_role(http_context: RequestContext) -> Json:
    """Remove a live override, so that the configuration or the built-in role applies again."""
    name, overrides = http_context.request.path_params["name"], http_context.services.registry.live_roles
    await overrides.refresh()
    if name not in overrides:
        raise MoebusError("not_found", f"The role '{name[:200]}' has no live override.")
    await overrides.remove(name)
    return {"name": name, "deleted": True}


def _describe_role(http_context: RequestContext, name: str) -> Json:
    registry = http_context.services.registry
    spec, models = (
        registry.get_roles()[name],
        [target.name for target in registry.resolve_role(name).targets if _is_visible(http_context, target)],
    )
    return {
        "name": name,
        "tier": spec.tier,
        "tags": spec.tags,
        "source": registry.get_role_source(name),
        "models": models,
    }


def _is_visible(http_context: RequestContext, target: Target) -> bool:
    return http_context.principal.admin or (
        not target.get_denial(http_context.get_caller()) and get_access_policy(http_context).allows_model(target.name)
    )
