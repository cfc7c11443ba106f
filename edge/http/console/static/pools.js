// The worker, router and embedder endpoints, with their limits and health.

import { getJson } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";
import { createBadge, createCard, createEmptyState, createMeter, createTable } from "./widgets.js";

const formatSeconds = (seconds) => (seconds < 120 ? `${seconds} s` : formatDuration(seconds * 1000));

function renderState({ backoff_remaining, backoff_reason, cooldown_remaining, healthy }) {
  if (backoff_remaining > 0) return [createBadge(`held for ${formatSeconds(backoff_remaining)}`, "bad"), h("small", { title: backoff_reason }, backoff_reason)];
  if (healthy === false) return createBadge("failing", "bad");
  return cooldown_remaining > 0 ? createBadge(`cooling for ${formatSeconds(cooldown_remaining)}`, "warn") : createBadge("ready", "good");
}

/** A limit of 0 means unlimited. */
const createLoadColumn = (title, used, limit, classes = "") => [
  title,
  (row) => (row[limit] ? [formatCount(row[used]), h("span.soft", ` of ${formatCount(row[limit])}`), createMeter(row[used], row[limit], title)] : formatCount(row[used])),
  `number.${classes}`,
];

/** An endpoint's models share a row, unless their limits or health differ. */
function groupRows({ live: liveStates, today }) {
  const rows = new Map();
  for (const [modelKey, { model, capabilities, ...state }] of Object.entries(liveStates)) {
    const name = modelKey.split("@").at(-1);
    const remainingSeconds = { backoff_remaining: Math.ceil(state.backoff_remaining), cooldown_remaining: Math.ceil(state.cooldown_remaining) };
    const row = { name, ...state, ...remainingSeconds, today: today[name] ?? { calls: 0, errors: 0 } };
    const groupKey = JSON.stringify(row);
    rows.set(groupKey, { ...row, models: [...(rows.get(groupKey)?.models ?? []), model] });
  }
  return [...rows.values()];
}

const NAME_COLUMN = ["Endpoint", (row) => [h("strong", row.name), " ", row.local === false && createBadge("hosted"), h("small", row.models.join(", "))], "wraps"];
const STATE_COLUMN = ["State", renderState, "short"];
const RATE_COLUMN = createLoadColumn("Calls/min", "rpm_used", "rpm_limit");
const CALLS_COLUMN = ["Calls today", ({ today }) => [formatCount(today.calls), today.errors > 0 && h("small", `${formatCount(today.errors)} failed`)], "number"];

const WORKER_COLUMNS = [
  NAME_COLUMN,
  STATE_COLUMN,
  createLoadColumn("Running", "running", "max_concurrency"),
  ["Waiting", (row) => formatCount(row.waiting), "number"],
  RATE_COLUMN,
  createLoadColumn("Tokens/min", "tpm_used", "tpm_limit", "wide-only"),
  createLoadColumn("Calls today", "rpd_used", "rpd_limit", "wide-only"),
  createLoadColumn("Tokens today", "tokens_today", "tokens_per_day", "wide-only"),
  ["Failed", (row) => formatCount(row.today.errors), "number"],
  ["Mean time", (row) => formatDuration(row.today.avg_latency), "number"],
];

export async function renderPools() {
  const [workers, routers, embedders] = await Promise.all(["v1/status", "v1/routers", "v1/embedders"].map((path) => getJson(path)));
  const renderCompactTable = (pool, emptyText) => createTable([NAME_COLUMN, STATE_COLUMN, RATE_COLUMN, CALLS_COLUMN], groupRows(pool), h("p.soft", emptyText));
  return [
    createCard("Worker pool", createTable(WORKER_COLUMNS, groupRows(workers), createEmptyState("No endpoints", "Run ", h("code", "moebus init"), " to name some."))),
    h(
      ".columns",
      createCard("Router pool", renderCompactTable(routers, "None is set up, so a request's size decides its tier.")),
      createCard("Embedders", renderCompactTable(embedders, "None is set up.")),
    ),
  ];
}
