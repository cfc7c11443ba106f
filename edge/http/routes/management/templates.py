"""Templates and profiles. An admin writes shared ones; a user writes their own, from the models of their key."""

from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import Response

from edge.http.inference import get_access_policy
from edge.http.request import RequestContext
from edge.http.routing import (
    DELETED_SCHEMA,
    UNREADABLE_ROW,
    Routes,
    Version,
    build_json_response,
    define_list,
    define_object,
    respond_with_etag,
)
from moebus.config.profile import Profile
from moebus.config.template import CATEGORIES, Template
from moebus.core.errors import MoebusError, build_field_error
from moebus.dialects.protocols import Json
from moebus.store.catalog import PUBLIC_OWNER, Catalog, CatalogEntry

routes = Routes()


class VersionedTemplate(Template):
    version: Version = None


class VersionedProfile(Profile):
    version: Version = None


MAX_DOCUMENT_BYTES = 256 * 1024  # a template is copied into every event of its requests
MAX_ENTRIES_PER_OWNER = 100  # every process keeps them all in memory
TEMPLATE = define_object("TemplateEntry", name=str, document=VersionedTemplate, owner=str, read_only=bool)
PROFILE = define_object("ProfileEntry", TEMPLATE, document=VersionedProfile)
PROFILES = define_object("Profiles", data=define_list(PROFILE), unreadable=define_list(UNREADABLE_ROW))
TEMPLATES = define_object("Templates", PROFILES, data=define_list(TEMPLATE), categories=dict[str, str])


class OwnerQuery(BaseModel):
    owner: str | None = Field(None, max_length=200, description="For an admin: this owner's, not the shared one.")


class SaveQuery(OwnerQuery):
    dry_run: bool = Field(False, description="Check the document, and save nothing.")


@routes("GET", "/v1/templates", response=TEMPLATES)
async def list_templates(http_context: RequestContext) -> Json:
    """List the templates that the caller may use, and the standard categories of expert."""
    return await _list_entries(http_context, http_context.services.templates) | {"categories": CATEGORIES}


@routes("GET", "/v1/templates/{name}", query=OwnerQuery, response=TEMPLATE)
async def get_template(http_context: RequestContext) -> Response:
    """Get one template."""
    return await _get_entry(http_context, http_context.services.templates)


@routes("PUT", "/v1/templates/{name}", body=VersionedTemplate, query=SaveQuery, response=TEMPLATE)
async def save_template(http_context: RequestContext) -> Response:
    """Create or replace a template. The next request uses it. A stale `version` gets 409."""
    body = await http_context.parse_body(VersionedTemplate)
    template = _remove_version(body, Template)
    get_access_policy(http_context).check_document(template)
    return await _save_entry(
        http_context, http_context.services.templates, template, body.version, http_context.services.profiles
    )


@routes("DELETE", "/v1/templates/{name}", query=OwnerQuery, response=DELETED_SCHEMA)
async def delete_template(http_context: RequestContext) -> Json:
    """Delete a template that no profile uses. A stale `If-Match` gets 409."""
    name, owner = http_context.request.path_params["name"], _resolve_owner(http_context)
    for profile in http_context.services.profiles.list_entries(None):
        if profile.document.expert_template_id == name and owner in (PUBLIC_OWNER, profile.owner):
            raise MoebusError("conflict", f"The profile '{profile.name}' uses this template. Change that first.")
    await http_context.services.templates.remove(name, owner, http_context.read_precondition())
    return {"name": name, "deleted": True}


@routes("GET", "/v1/profiles", response=PROFILES)
async def list_profiles(http_context: RequestContext) -> Json:
    """List the profiles that the caller may use."""
    return await _list_entries(http_context, http_context.services.profiles)


@routes("GET", "/v1/profiles/{name}", query=OwnerQuery, response=PROFILE)
async def get_profile(http_context: RequestContext) -> Response:
    """Get one profile."""
    return await _get_entry(http_context, http_context.services.profiles)


@routes("PUT", "/v1/profiles/{name}", body=VersionedProfile, query=SaveQuery, response=PROFILE)
async def save_profile(http_context: RequestContext) -> Response:
    """Create or replace a profile. The next request uses it. A stale `version` gets 409."""
    body = await http_context.parse_body(VersionedProfile)
    profile = _remove_version(body, Profile)
    template = profile.expert_template_id
    if template and not http_context.services.templates.get(template, _resolve_owner(http_context)):
        raise build_field_error("expert_template_id", f"there is no template '{template[:200]}'")
    get_access_policy(http_context).check_document(profile)
    return await _save_entry(
        http_context, http_context.services.profiles, profile, body.version, http_context.services.templates
    )


@routes("DELETE", "/v1/profiles/{name}", query=OwnerQuery, response=DELETED_SCHEMA)
async def delete_profile(http_context: RequestContext) -> Json:
    """Delete a profile that no key has as its default. A stale `If-Match` gets 409."""
    name, owner = http_context.request.path_params["name"], _resolve_owner(http_context)
    for key in await http_context.services.keys.list_keys():
        if key.profile == name and owner in (PUBLIC_OWNER, key.owner):
            raise MoebusError("conflict", f"This is the default profile of the key {key.id}. Change that first.")
    await http_context.services.profiles.remove(name, owner, http_context.read_precondition())
    return {"name": name, "deleted": True}


def _resolve_owner(http_context: RequestContext) -> str:
    requested = http_context.parse_query(OwnerQuery).owner
    return (
        PUBLIC_OWNER
        if http_context.principal.admin and not requested
        else http_context.principal.resolve_owner(requested)
    )


def _list_visible_entries(http_context: RequestContext, catalog: Catalog[Any]) -> list[CatalogEntry[Any]]:
    principal = http_context.principal
    if principal.admin:
        return catalog.list_entries(None)
    return [
        entry if entry.owner else CatalogEntry(entry.name, entry.document, read_only=True)
        for entry in catalog.list_entries(principal.owner)
        if entry.owner or get_access_policy(http_context).allows_model(entry.name)
    ]


async def _get_entry(http_context: RequestContext, catalog: Catalog[Any]) -> Response:
    await catalog.refresh()
    name, owner = http_context.request.path_params["name"], _resolve_owner(http_context)
    for entry in _list_visible_entries(http_context, catalog):
        if entry.name == name and entry.owner in (PUBLIC_OWNER, owner):
            return _respond_with_entry(entry)
    raise MoebusError("not_found", f"There is no template or profile named '{name[:200]}'.")


async def _save_entry(
    http_context: RequestContext,
    catalog: Catalog[Any],
    document: Template | Profile,
    version: str | None,
    other_catalog: Catalog[Any],
) -> Response:
    name, owner = http_context.request.path_params["name"], _resolve_owner(http_context)
    if http_context.body_size > MAX_DOCUMENT_BYTES:
        raise MoebusError("too_large", f"The document exceeds the limit of {MAX_DOCUMENT_BYTES // 1024} KiB.")
    if other_catalog.get(name, owner) or name in http_context.services.registry.list_names():
        raise MoebusError("conflict", f"'{name}' is already the name of a template, profile, model or alias.")
    if (
        owner
        and sum(entry.owner == owner and entry.name != name for entry in catalog.list_entries(owner))
        >= MAX_ENTRIES_PER_OWNER
    ):
        raise MoebusError("conflict", f"An owner may store {MAX_ENTRIES_PER_OWNER} entries. Delete one first.")
    precondition = http_context.read_precondition(version)
    if not http_context.parse_query(SaveQuery).dry_run:
        return _respond_with_entry(await catalog.save(name, owner, document, precondition))
    await catalog.refresh()
    catalog.validate_save(name, owner, document, precondition)
    return build_json_response(_describe_entry(CatalogEntry(name, document, owner, version=version)))


async def _list_entries(http_context: RequestContext, catalog: Catalog[Any]) -> Json:
    await catalog.refresh()
    unreadable = catalog.list_unreadable(http_context.principal.owner_filter)
    return {
        "data": [_describe_entry(entry) for entry in _list_visible_entries(http_context, catalog)],
        "unreadable": unreadable,
    }


def _describe_entry(entry: CatalogEntry[Any]) -> Json:
    """The version is inside `document`, because that is the part that a client sends back."""
    document = entry.document.model_dump(mode="json") | ({"version": entry.version} if entry.version else {})
    return {"name": entry.name, "document": document, "owner": entry.owner, "read_only": entry.read_only}


def _respond_with_entry(entry: CatalogEntry[Any]) -> Response:
    return respond_with_etag(_describe_entry(entry), entry.version)


def _remove_version[M: BaseModel](body: BaseModel, model: type[M]) -> M:
    """The version must not reach events, digests or cache keys."""
    return model.model_construct(**{name: getattr(body, name) for name in body.model_fields_set - {"version"}})
