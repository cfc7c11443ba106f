// Display formats for numbers, durations and timestamps.

export const MISSING_VALUE = "–";

const createFormatter = (options) => new Intl.NumberFormat("en", options).format;
const formatInteger = createFormatter({ maximumFractionDigits: 0 });
const formatCompact = createFormatter({ notation: "compact", maximumSignificantDigits: 3 });
const formatTwoDigits = createFormatter({ maximumSignificantDigits: 2 });
const formatDollars = createFormatter({ style: "currency", currency: "USD" });
const formatSmallDollars = createFormatter({ style: "currency", currency: "USD", maximumSignificantDigits: 2 });
const allowMissing = (format) => (value) => (value == null ? MISSING_VALUE : format(value));

export const formatCount = allowMissing((value) => (Math.abs(value) < 10_000 ? formatInteger(value) : formatCompact(value)));
export const formatRate = allowMissing((value) => `${value < 10 ? formatTwoDigits(value) : formatCount(value)}/min`);
export const formatUsd = allowMissing((value) => (value && Math.abs(value) < 0.1 ? formatSmallDollars(value) : formatDollars(value)));
/** The cost of a request's summary. With an unpriced model it is a lower bound. */
export const formatCost = ({ cost, known_cost }) => (cost == null && known_cost ? `≥ ${formatUsd(known_cost)}` : formatUsd(cost));
export const formatPercent = allowMissing((fraction) => `${fraction < 0.1 ? formatTwoDigits(fraction * 100) : formatInteger(fraction * 100)}%`);
export const formatPlural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
export const formatLabel = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const formatJson = (value) => JSON.stringify(value, null, 2);

export const formatDuration = allowMissing((ms) => {
  if (ms < 10) return `${ms.toFixed(1)} ms`;
  if (ms < 1000) return `${formatInteger(ms)} ms`;
  return ms < 120_000 ? `${(ms / 1000).toFixed(ms < 10_000 ? 2 : 0)} s` : `${formatInteger(ms / 60_000)} min`;
});

/** Format Unix time in seconds. The date is omitted if it is today's. */
export const formatTimestamp = allowMissing((seconds) => {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const extraOptions = isToday ? { second: "2-digit" } : { month: "short", day: "numeric" };
  return date.toLocaleString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...extraOptions });
});
