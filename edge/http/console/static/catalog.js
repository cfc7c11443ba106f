// The list and the editor that templates and profiles share.

import { appendQuery, callApi, encodePath, getJson, sendJson } from "./api.js";
import { h, setChildren } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { formatJson } from "./format.js";
import { createConflictError, isVersionConflict, mergeEdits, renderUnreadableRows } from "./stored-rows.js";
import { createBadge, createButton, createCard, createEmptyState, createHeading, createNotice, createTable, debounce, openDialog, showFormError, showToast } from "./widgets.js";

/** `kind` has `page`, `title`, `noun`, `description`, `columns`, `getSummary`, `createBlank` and the async `renderForm`. */
export async function renderCatalog(kind, { item, query }) {
  const listing = await getListing(kind);
  const findEntry = (name) => listing.data.find((entry) => entry.name === name && entry.owner === (query.owner ?? ""));
  if (item) return findEntry(item) ? renderEditor(kind, listing, findEntry(item)) : createEmptyState(`There is no such ${kind.noun}.`);
  if (query.copy) return renderEditor(kind, listing, { document: findEntry(query.copy)?.document ?? kind.createBlank() }, `${query.copy}-copy`);
  return query.new ? renderEditor(kind, listing, { document: kind.createBlank() }) : renderList(kind, listing);
}

/** The editor shows the document without its version, so that the JSON can be copied into a file. */
const extractVersion = ({ document: { version, ...document }, ...entry }) => ({ ...entry, document, version });

async function getListing(kind) {
  const listing = await getJson(`v1/${kind.page}`);
  return { ...listing, data: listing.data.map(extractVersion) };
}

const getEntryUrl = (kind, { name, owner }) => appendQuery(encodePath`#/${kind.page}/${name}`, { owner });

function renderList(kind, listing) {
  const getPath = ({ name, owner }) => appendQuery(encodePath`v1/${kind.page}/${name}`, { owner });
  const showUnreadable = ({ unreadable }) => setChildren(unreadableRows, renderUnreadableRows(unreadable, getPath, async () => showUnreadable(await getListing(kind))));
  const unreadableRows = h(".stack");
  const renderOwnerBadge = (entry) => (entry.read_only ? createBadge("read-only") : createBadge(entry.owner || "shared", "accent"));
  const columns = [
    ["Name", (entry) => [h("a", { href: getEntryUrl(kind, entry) }, entry.name), h("small", kind.getSummary(entry.document))], "main"],
    ...kind.columns.map(([title, renderCell, classes]) => [title, (entry) => renderCell(entry.document), classes]),
    ["Owner", renderOwnerBadge],
  ];
  return [
    createHeading(kind.title, kind.description, h("a.button.primary", { href: `#/${kind.page}?new=1` }, `New ${kind.noun}`)),
    listing.unreadable.length > 0 && showUnreadable(listing),
    createCard(null, createTable(columns, listing.data, createEmptyState(`No ${kind.page} yet`, "Make one here, or name a file in moebus.yaml."))),
  ];
}

async function renderEditor(kind, listing, entry, suggestedName = "") {
  const isNew = !entry.name;
  const target = { name: entry.name ?? suggestedName };
  const getEntryPath = (query) => appendQuery(encodePath`v1/${kind.page}/${target.name}`, { owner: entry.owner, ...query });
  const body = h("fieldset.stack", { disabled: entry.read_only });
  const [errorNotice, statusText] = [createNotice(""), h("small", { role: "status" })];
  const jsonInput = h("textarea.mono", { rows: 28, "aria-label": "JSON", spellcheck: "false" });
  let draft = entry.document;
  let base = structuredClone(draft); // the stored document at `version`
  let version = entry.version;
  let lastSave = Promise.resolve();
  let latestSequenceNumber = 0;
  let editCount = 0;
  let submittedEditCount = 0; // `editCount` at the last submit

  const getDraft = () => (jsonInput.isConnected ? JSON.parse(jsonInput.value) : draft);

  async function putDraft(query) {
    if (!target.name) throw Object.assign(new Error(`Give the ${kind.noun} a name.`), { param: "name" });
    const isNameTaken = listing.data.some((other) => other.name === target.name && !other.read_only);
    if (isNew && isNameTaken) throw Object.assign(new Error(`There is already a ${kind.noun} of this name.`), { param: "name" });
    if (query?.dry_run) return sendJson("PUT", getEntryPath(query), getDraft());
    const headers = version ? { "if-match": `"${version}"` } : { "if-none-match": "*" };
    const saved = extractVersion(await (await callApi("PUT", getEntryPath(), { body: getDraft(), headers })).json());
    [base, version] = [saved.document, saved.version];
    return saved;
  }

  /** After a version conflict, apply the user's edits to the stored document, and throw an error that says so. */
  async function rebaseEdits(error) {
    if (!isVersionConflict(error)) throw error;
    const stored = (await getListing(kind)).data.find((other) => other.name === target.name && other.owner === (entry.owner ?? ""));
    if (!stored) {
      version = undefined;
      throw new Error(`Not saved: someone else deleted this ${kind.noun}. Save again to create it.`);
    }
    const conflict = createConflictError(kind.noun, base, stored.document);
    draft = mergeEdits(base, getDraft(), stored.document);
    [base, version] = [structuredClone(stored.document), stored.version];
    if (jsonInput.isConnected) jsonInput.value = formatJson(draft);
    else setChildren(body, await kind.renderForm(draft, listing));
    throw conflict;
  }

  /** Show the outcome of `action`, unless a later call has superseded it. */
  async function reportOutcome(action, successMessage) {
    const sequenceNumber = ++latestSequenceNumber;
    const error = await action().then(() => null, (failure) => failure);
    if (sequenceNumber !== latestSequenceNumber) return;
    showFormError(form, errorNotice, error);
    setChildren(statusText, !error && successMessage);
  }

  const markUnsaved = (unsaved) => form.toggleAttribute("data-unsaved", unsaved);
  const scheduleValidation = debounce(() => editCount > submittedEditCount && reportOutcome(() => putDraft({ dry_run: true }), "Valid, not yet saved"), 400);

  function handleEdit() {
    editCount++;
    markUnsaved(true);
    scheduleValidation();
  }

  async function saveDraft() {
    const sentEditCount = (submittedEditCount = editCount);
    // Saves run in sequence, since each needs the version that the previous one returns.
    const saved = await (lastSave = lastSave.catch(() => {}).then(() => putDraft().catch(rebaseEdits)));
    markUnsaved(editCount > sentEditCount);
    showToast(`Saved ${saved.name}. The next request uses it.`);
    if (isNew) location.hash = getEntryUrl(kind, saved);
  }

  async function switchView() {
    if (jsonInput.isConnected) {
      // The form needs every field, and the server supplies defaults for those that the JSON omits.
      if (!entry.read_only) draft = (await putDraft({ dry_run: true })).document;
      setChildren(body, await kind.renderForm(draft, listing));
    } else {
      jsonInput.value = formatJson(draft);
      setChildren(body, jsonInput);
    }
    viewToggle.textContent = jsonInput.isConnected ? "Show as form" : "Show as JSON";
  }

  async function deleteEntry() {
    await sendJson("DELETE", getEntryPath());
    markUnsaved(false);
    location.hash = `#/${kind.page}`;
  }

  const viewToggle = createButton("Show as JSON", switchView);
  const confirmDeletion = () => openDialog(`Delete ${entry.name}?`, h("p", "Requests that name it will fail."), "Delete", deleteEntry);
  const form = h(
    "form.stack",
    { oninput: handleEdit, onsubmit: (event) => (event.preventDefault(), reportOutcome(saveDraft, "Saved")) },
    isNew && createCard(null, h(".fields", createFieldFactory(target).text("name", "Name", { hint: "What a request gives as its model" }))),
    setChildren(body, await kind.renderForm(draft, listing)),
    !entry.read_only && h(".card.savebar", errorNotice, h(".row", h("button.primary", "Save"), statusText)),
  );
  const description = entry.read_only ? "Read-only here. Copy it to make changes." : entry.owner ? `Only ${entry.owner} can use it.` : kind.description;
  const entryActions = !isNew && [
    h("a.button", { href: appendQuery("#/playground", { model: entry.name }) }, "Try it"),
    h("a.button", { href: appendQuery(`#/${kind.page}`, { copy: entry.name, owner: entry.owner }) }, "Copy"),
    !entry.read_only && createButton("Delete", confirmDeletion, "danger"),
  ];
  return [createHeading(entry.name ?? `New ${kind.noun}`, description, viewToggle, entryActions), form];
}
