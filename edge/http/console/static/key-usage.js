// An API key's usage against its budgets.

import { h } from "./dom.js";
import { formatCount, formatUsd } from "./format.js";
import { createCard, createDefinitionList, createMeter } from "./widgets.js";

export function renderUsage(key, unit, period) {
  const [used, limit] = [key.usage[period][unit], key[`${unit}_per_${period}`]];
  const format = unit === "usd" ? formatUsd : formatCount;
  if (limit == null) return format(used);
  return [format(used), h("span.soft", ` of ${format(limit)}`), createMeter(used, limit, `${unit} used this ${period}`)];
}

export const renderKeyUsage = (key) =>
  createCard(
    "Your key",
    createDefinitionList({
      "Tokens today": renderUsage(key, "tokens", "day"),
      "Tokens this month": renderUsage(key, "tokens", "month"),
      "Spend today": renderUsage(key, "usd", "day"),
      "Spend this month": renderUsage(key, "usd", "month"),
      "Rate limit": key.rpm && `${key.rpm} requests a minute`,
      "May use": key.models?.join(", "),
      "Local only": key.local_only && "yes",
    }),
  );
