// The overview page: the pipeline, traffic, spend and the pools.

import { renderKeyUsage } from "./key-usage.js";
import { appendQuery, getJson } from "./api.js";
import { h } from "./dom.js";
import { createSelect } from "./fields.js";
import { formatCount, formatDuration, formatPercent, formatPlural, formatRate, formatTimestamp, formatUsd } from "./format.js";
import { renderPipeline } from "./pipeline.js";
import { renderPools } from "./pools.js";
import { createAsyncRegion, createCard, createEmptyState, createHeading, createNotice, createStatCards, createTable, startPolling } from "./widgets.js";

const WINDOWS = [[300, "Last 5 minutes"], [3600, "Last hour"], [86400, "Last 24 hours"], [604800, "Last 7 days"], [2592000, "Last 30 days"]];

let window_s = 3600; // module state, so it persists across navigation

/** Fall back to the token count when no model has a price. */
const formatSavings = ({ usd: dollars, tokens }) => (!dollars && tokens ? `${formatCount(tokens)} tokens` : formatUsd(dollars));

const formatEstimate = (estimate, sampleCount) => (sampleCount ? `≈ ${estimate}` : estimate);

function renderTotals({ total, cache, escalation }) {
  const tasks = escalation.kept + escalation.escalated;
  return createStatCards(
    ["Requests", formatCount(total.requests), total.errors ? `${formatCount(total.errors)} failed` : "none failed"],
    ["Median time", formatDuration(total.p50_ms), total.requests > 0 && `95% within ${formatDuration(total.p95_ms)}`],
    ["Spend", formatUsd(total.usd), [`${formatCount(total.tokens)} tokens`, total.background_usd > 0 && `, ${formatUsd(total.background_usd)} in background calls`, total.unpriced > 0 && `, ${formatPlural(total.unpriced, "request")} unpriced`]],
    ["Cache saved", formatEstimate(formatSavings(cache), cache.hits), [formatPlural(cache.hits, "hit"), cache.hits > 0 && `, ${formatPercent(cache.hits / total.requests)} of requests`]],
    ["Escalation saved", formatEstimate(formatUsd(escalation.usd), tasks), tasks ? `${formatCount(escalation.kept)} of ${formatPlural(tasks, "task")} needed no fallback` : "no task had a fallback"],
  );
}

function renderTraffic({ series, since, window_s, total }) {
  const peakRequestCount = Math.max(...series.map((bucket) => bucket.requests), 1);
  const renderBar = (tone, requests) => h(`i.${tone}`, { style: { height: `${(100 * requests) / peakRequestCount}%` } });
  const renderColumn = ({ requests, errors, usd: spent }, index) => {
    const title = `${formatTimestamp(since + (index * window_s) / series.length)}: ${formatPlural(requests, "request")}, ${errors} failed, ${formatUsd(spent)}`;
    return h("", { title }, renderBar("bad", errors), renderBar("accent", requests - errors));
  };
  return createCard(
    ["Traffic", h("small", `${formatRate(total.per_minute)} on average, ${formatRate((peakRequestCount * 60 * series.length) / window_s)} at most`)],
    h(".chart", { role: "img", "aria-label": `${formatPlural(total.requests, "request")} over time` }, series.map(renderColumn)),
    h(".row.apart", h("small", formatTimestamp(since)), h("small", "now")),
  );
}

function renderSpend(title, noun, rows, filter) {
  const columns = [
    [noun, (row) => h("a", { href: appendQuery("#/requests", { [filter]: row.name }) }, row.name), "main"],
    ["Requests", (row) => formatCount(row.requests), "number"],
    ["Tokens", (row) => formatCount(row.tokens), "number"],
    ["Spend", (row) => formatUsd(row.usd), "number"],
  ];
  return createCard(title, createTable(columns, rows));
}

export function renderPage({ principal }) {
  async function renderOverview() {
    const [overview, status, currentPrincipal] = await Promise.all([
      getJson("v1/overview", { window_s }),
      principal.admin ? getJson("v1/stages").catch((error) => ({ stages: [], problems: [error.message] })) : null,
      !principal.admin && getJson("v1/me"),
    ]);
    const gettingStartedLinks = [h("a", { href: "#/playground" }, "Ask something"), " or ", h("a", { href: "#/help" }, "connect a client"), "."];
    const byOwner = principal.admin ? renderSpend("By owner", "Owner", overview.owners, "owner") : renderKeyUsage(currentPrincipal.key);
    return [
      !overview.complete && createNotice("Still reading the log, so these figures are too low.", "warn"),
      renderTotals(overview),
      renderPipeline(overview.stages, status),
      overview.total.requests
        ? [renderTraffic(overview), h(".columns", renderSpend("By model", "Asked for", overview.models, "q"), byOwner)]
        : [createCard(null, createEmptyState("No requests in this time", gettingStartedLinks)), currentPrincipal && renderKeyUsage(currentPrincipal.key)],
    ];
  }

  const overviewRegion = createAsyncRegion(renderOverview);
  const selectWindow = (seconds) => ((window_s = seconds), overviewRegion.refresh());
  return [
    createHeading("Overview", principal.admin ? "The whole gateway, live." : "Your own requests, live.", createSelect("Time", WINDOWS, window_s, selectWindow)),
    startPolling(overviewRegion),
    principal.admin && startPolling(createAsyncRegion(renderPools)),
  ];
}
