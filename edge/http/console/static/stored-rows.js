// Notices about stored rows: those that cannot be read, and those that someone else has changed.

import { sendJson } from "./api.js";
import { h } from "./dom.js";
import { createButton, createCard, createNotice, createTable, openDialog } from "./widgets.js";

/** `rows` is a listing's `unreadable`. `getPath(row)` returns the path that deletes one. */
export function renderUnreadableRows(rows, getPath, onDeleted) {
  if (!rows.length) return null;
  async function confirmDeletion(row) {
    await openDialog(`Delete ${row.name}?`, h("p", "This cannot be undone."), "Delete", () => sendJson("DELETE", getPath(row)));
    await onDeleted();
  }
  const columns = [
    ["Name", (row) => [h("strong", row.name), row.owner && h("small", row.owner)], "wraps"],
    ["Error", (row) => row.error, "wraps"],
    ["", (row) => createButton("Delete", () => confirmDeletion(row), "small.danger"), "number"],
  ];
  const explanation = createNotice("These are not in use. They are corrupt, or a newer release of moebus wrote them.", "warn");
  return createCard("Unreadable", explanation, createTable(columns, rows));
}

export const isVersionConflict = (error) => error.status === 409 && error.param === "version";

const isEqual = (left, right) => JSON.stringify(left ?? null) === JSON.stringify(right ?? null);
const isObject = (value) => value?.constructor === Object;

/** The paths of the fields in which two documents differ. */
export function listChangedFields(before, after, path = []) {
  if (!isObject(before) || !isObject(after)) return isEqual(before, after) ? [] : [path.join(".")];
  return Object.keys({ ...before, ...after }).flatMap((name) => listChangedFields(before[name], after[name], [...path, name]));
}

/** A three-way merge: `current`, with the changes from `base` to `edited`. Where both changed a field, `edited` wins. */
export function mergeEdits(base, edited, current) {
  if (isEqual(base, edited)) return current;
  if (![base, edited, current].every(isObject)) return edited;
  const entries = Object.keys({ ...current, ...edited }).map((name) => [name, mergeEdits(base[name], edited[name], current[name])]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

export function createConflictError(noun, base, current) {
  const fields = listChangedFields(base, current).join(", ");
  return new Error(`Not saved: someone else changed this ${noun}${fields && ` (${fields})`}. Your edits are now shown on top of theirs. Check them, and save again.`);
}
