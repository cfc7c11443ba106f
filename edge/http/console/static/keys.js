// API keys, with their limits and usage.

import { encodePath, getJson, saveKey, sendJson } from "./api.js";
import { renderUsage } from "./key-usage.js";
import { h, setChildren } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { formatCount, formatUsd } from "./format.js";
import { createConflictError, isVersionConflict, mergeEdits, renderUnreadableRows } from "./stored-rows.js";
import { createAsyncRegion, createBadge, createButton, createCard, createCopyButton, createEmptyState, createHeading, createNotice, createTable, openDialog } from "./widgets.js";

const getSettings = ({ id, created_at, usage, version, ...settings }) => settings;

async function renderKeyForm(settings, isFirst) {
  const profiles = (await getJson("v1/profiles")).data.map((entry) => entry.name);
  const field = createFieldFactory(settings);
  const unlimited = { placeholder: "No limit" };
  return h(
    ".fields",
    isFirst && h(".field.whole", createNotice("The first key is an admin key. Once it exists, every client needs a key.", "warn")),
    field.text("owner", "Owner", { required: true, hint: "An owner's keys share requests and memory" }),
    field.text("name", "Label", { blank: "" }),
    field.list("models", "May use", { fullWidth: true, placeholder: "Everything", hint: "Templates, profiles and models, with commas between" }),
    field.select("profile", "Default profile", [[null, "None"], ...new Set(profiles)]),
    field.number("rpm", "Requests a minute", unlimited),
    field.number("tokens_per_day", "Tokens a day", unlimited),
    field.number("tokens_per_month", "Tokens a month", unlimited),
    field.number("usd_per_day", "USD a day", unlimited),
    field.number("usd_per_month", "USD a month", unlimited),
    field.checkbox("local_only", "Local only", "No hosted model, search or remote tool"),
    field.checkbox("store_bodies", "Store bodies", "When off, no text of its requests is cached, learned or logged"),
    !isFirst && field.checkbox("admin", "Admin", "Sees and changes everything"),
  );
}

export function renderPage({ principal }) {
  async function createKey() {
    const isFirst = !principal.has_keys;
    const settings = { store_bodies: true, ...(isFirst && { owner: principal.owner, admin: true }) };
    let createdKey;
    await openDialog("New key", await renderKeyForm(settings, isFirst), "Create", async () => {
      createdKey = await sendJson("POST", "v1/keys", settings);
      if (isFirst) saveKey(createdKey.secret);
    });
    if (!createdKey) return;
    const secret = [h("p", "Copy it now. Only its hash is kept."), h("pre", createdKey.secret), h(".row", createCopyButton(createdKey.secret))];
    await openDialog(`Key for ${createdKey.owner}`, secret, "Done");
    if (isFirst) dispatchEvent(new Event("signed-in"));
    else await list.refresh();
  }

  async function editKey(key) {
    let [version, base, settings] = [key.version, getSettings(key), getSettings(key)];
    const content = h("", await renderKeyForm(settings));

    async function saveSettings() {
      try {
        await sendJson("PUT", encodePath`v1/keys/${key.id}`, { ...settings, version });
      } catch (error) {
        const current = isVersionConflict(error) && (await getJson("v1/keys")).data.find(({ id }) => id === key.id);
        if (!current) throw error;
        const conflict = createConflictError("key", base, getSettings(current));
        settings = mergeEdits(base, settings, getSettings(current));
        [version, base] = [current.version, getSettings(current)];
        setChildren(content, await renderKeyForm(settings));
        throw conflict;
      }
    }

    await openDialog(`Key ${key.id}`, content, "Save", saveSettings);
    await list.refresh();
  }

  async function revokeKey({ id, owner }) {
    const warning = id === principal.key?.id ? "You are signed in with this key." : "Its clients are refused from then on.";
    await openDialog(`Revoke this key of ${owner}?`, h("p", warning), "Revoke", () => sendJson("DELETE", encodePath`v1/keys/${id}`));
    await list.refresh();
  }

  const renderLimitBadges = (key) => [
    key.admin && createBadge("admin", "accent"),
    key.local_only && createBadge("local only", "good"),
    !key.store_bodies && createBadge("no-store", "good"),
    key.rpm && createBadge(`${key.rpm}/min`),
  ];
  const renderMonthlyUsage = (key) => h("small.narrow-only", `This month: ${formatCount(key.usage.month.tokens)} tokens, ${formatUsd(key.usage.month.usd)}`);
  const columns = [
    ["Owner", (key) => [h("strong", key.owner), " ", renderLimitBadges(key).map((limitBadge) => limitBadge && [limitBadge, " "]), h("small", key.name && `${key.name} · `, key.id), renderMonthlyUsage(key)], "wraps"],
    ["May use", (key) => (key.models ? key.models.join(", ") || "Nothing" : "Everything"), "short.wide-only"],
    ["Tokens today", (key) => renderUsage(key, "tokens", "day"), "number.wide-only"],
    ["Tokens this month", (key) => renderUsage(key, "tokens", "month"), "number.wide-only"],
    ["Spend today", (key) => renderUsage(key, "usd", "day"), "number.wide-only"],
    ["Spend this month", (key) => renderUsage(key, "usd", "month"), "number.wide-only"],
    ["", (key) => h(".row", createButton("Edit", () => editKey(key), "small"), createButton("Revoke", () => revokeKey(key), "small.danger")), "number"],
  ];
  const renderEmptyState = () => createEmptyState("No keys yet", !principal.has_keys && "Until there is one, moebus serves this machine only.");
  const list = createAsyncRegion(async () => {
    const { data, unreadable } = await getJson("v1/keys");
    return [renderUnreadableRows(unreadable, (row) => encodePath`v1/keys/${row.name}`, list.refresh), createCard(null, createTable(columns, data, renderEmptyState()))];
  });
  return [createHeading("Keys", "Who may use the gateway, and how much.", createButton("New key", createKey, "primary")), list];
}
