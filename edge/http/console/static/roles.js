// Roles, which select a model when a template specifies none.

import { encodePath, getJson, sendJson } from "./api.js";
import { h } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { renderUnreadableRows } from "./stored-rows.js";
import { createAsyncRegion, createBadge, createButton, createCard, createEmptyState, createHeading, createTable, openDialog } from "./widgets.js";

const TIERS = ["light", "medium", "heavy", "reasoning"];
const MAX_VISIBLE_MODELS = 3;

const formatTags = ({ tags }) => tags.join(", ") || null;

export function renderPage() {
  async function editRole({ name, tier = "medium", tags = [] }) {
    const role = { name, tier, tags };
    const field = createFieldFactory(role);
    const form = h(
      ".fields",
      !name && field.text("name", "Name", { required: true, fullWidth: true, hint: "Requests ask for it as role:NAME" }),
      field.select("tier", "Tier", TIERS, { hint: "Nearer tiers come first" }),
      field.list("tags", "Tags", { blank: [], hint: "Models that have them all come first" }),
    );
    const saveRole = () => sendJson("PUT", encodePath`v1/roles/${role.name}`, { tier: role.tier, tags: role.tags });
    await openDialog(name ? `Role: ${name}` : "New role", form, "Save", saveRole);
    await list.refresh();
  }

  function renderActions(role) {
    const resetRole = () => sendJson("DELETE", encodePath`v1/roles/${role.name}`).then(list.refresh);
    return h(".row", role.source === "live" && createButton("Reset", resetRole, "small"), createButton("Edit", () => editRole(role), "small"));
  }

  const renderSelectedModels = ({ models: [first, ...others] }) =>
    first && [first, others.length > 0 && h("small", `then ${others.slice(0, MAX_VISIBLE_MODELS).join(", ")}`, others.length > MAX_VISIBLE_MODELS && ", …")];
  const roleColumns = [
    ["Role", (role) => h("strong", role.name)],
    ["Tier", (role) => role.tier, "wide-only"],
    ["Tags", formatTags, "short.wide-only"],
    ["Picks", renderSelectedModels, "wraps"],
    ["Set by", (role) => createBadge(role.source, role.source === "live" ? "accent" : "plain"), "wide-only"],
    ["", renderActions, "number"],
  ];
  const modelColumns = [
    ["Model", (model) => model.name, "wraps"],
    ["Tier", (model) => model.tier],
    ["Tags", formatTags, "short.wide-only"],
    ["Runs", (model) => (model.local ? createBadge("local", "good") : createBadge("hosted", "warn"))],
  ];
  const list = createAsyncRegion(async () => {
    const { roles, models, unreadable } = await getJson("v1/roles");
    const emptyState = createEmptyState("No models", "List them under models in moebus.yaml.");
    return [
      renderUnreadableRows(unreadable, (row) => encodePath`v1/roles/${row.name}`, list.refresh),
      createCard(null, createTable(roleColumns, roles)),
      createCard("Models to pick from", createTable(modelColumns, models, emptyState)),
    ];
  });
  return [createHeading("Roles", "A role picks a model wherever a template names none.", createButton("New role", () => editRole({}), "primary")), list];
}
