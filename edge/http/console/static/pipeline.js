// The stages in their order, each with its rate, latency and lag.

import { h } from "./dom.js";
import { formatCount, formatDuration, formatPlural, formatRate } from "./format.js";
import { createBadge, createCard, createDefinitionList, createNotice } from "./widgets.js";

const STAGES = ["classify", "plan", "expert", "judge", "curate", "ingest"];

/** `timings` come from the traces, which end before curate. `status` comes from the bus, and only an admin has it. */
export function renderPipeline(timings, status) {
  const findStageStatus = (name) => status?.stages.find((stageStatus) => stageStatus.stage === name);

  function renderStage(name) {
    const [timing, state] = [timings[name], findStageStatus(name)];
    const { per_minute } = state ?? timing;
    const { p50_ms, p95_ms } = timing ?? state;
    const times = { Rate: formatRate(per_minute), Median: formatDuration(p50_ms), "95%": formatDuration(p95_ms) };
    const load = state && { Lag: formatCount(state.lag), Workers: state.workers ? formatCount(state.workers) : createBadge("none", "bad") };
    const isActive = state?.in_flight > 0 || per_minute > 0;
    return h(isActive ? "li.flowing" : "li", { "data-stage": name }, h("h3", name), createDefinitionList({ ...times, ...load }));
  }

  const { direct } = timings;
  const summaryParts = [
    status?.stages.length > 0 && "Rates of the last minute",
    direct.requests > 0 && `${formatPlural(direct.requests, "direct request")}, median ${formatDuration(direct.p50_ms)}`,
    findStageStatus("learn")?.lag > 0 && `${formatCount(findStageStatus("learn").lag)} waiting for the learner`,
    findStageStatus("jobs")?.lag > 0 && `${formatPlural(findStageStatus("jobs").lag, "job")} open`,
  ];
  return createCard(
    ["Pipeline", h("small", summaryParts.filter(Boolean).join(" · "))],
    status?.problems.map((message) => createNotice(message)),
    h("ol.pipeline", STAGES.filter((name) => timings[name] || findStageStatus(name)).map(renderStage)),
  );
}
