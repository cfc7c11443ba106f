// Profiles for coding agents.

import { getJson, listModelNames } from "./api.js";
import { renderCatalog } from "./catalog.js";
import { h } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { createAgentMemoryFields, createModelField } from "./templates.js";
import { createCard } from "./widgets.js";

const MODES = [["moe_orchestrated", "The template's team"], ["native", "The tool model"]];
const TOOL_CHOICES = [["auto", "As the model likes"], ["required", "Until the turn has a result"]];

async function renderProfileForm(profile, { data }) {
  const [names, listing] = await Promise.all([listModelNames(), getJson("v1/templates")]);
  const templates = [...new Set(listing.data.map((entry) => entry.name))];
  const pipelineNames = ["auto", ...templates, ...data.map((entry) => entry.name)];
  const suggestions = names.filter((name) => !pipelineNames.includes(name));
  const field = createFieldFactory(profile);
  return [
    createCard(
      "Turns with tools",
      h(
        ".fields",
        createModelField(profile, ["tool_model", "tool_endpoint"], "", "Tool model", { suggestions, placeholder: "model@endpoint" }),
        field.select("tool_choice", "Call tools", TOOL_CHOICES),
        field.number("tool_max_tokens", "Maximum output tokens", { placeholder: "As the client asks" }),
        field.textarea("system_prompt_prefix", "Put before the system prompt", { blank: "" }),
      ),
    ),
    createCard(
      "Other turns",
      h(
        ".fields",
        field.select("moe_mode", "Answered by", MODES),
        field.select("expert_template_id", "Template", [[null, "The default one"], ...templates]),
        field.number("reasoning_max_tokens", "Maximum output tokens", { placeholder: "As the client asks" }),
      ),
      field.checkbox("stream_think", "Show progress", "On the client's reasoning channel"),
    ),
    createCard("Memory", h(".fields", createAgentMemoryFields(field))),
  ];
}

const PROFILES = {
  page: "profiles",
  title: "Profiles",
  noun: "profile",
  description: "A profile says how a coding agent's requests are served.",
  getSummary: (profile) => (profile.moe_mode === "native" ? "The tool model answers every turn" : "The team answers turns without tools"),
  columns: [
    ["Tool model", (profile) => [profile.tool_model, profile.tool_endpoint].filter(Boolean).join("@") || null, "short"],
    ["Template", (profile) => profile.expert_template_id, "short.wide-only"],
  ],
  createBlank: () => ({ moe_mode: "moe_orchestrated", tool_choice: "auto", stream_think: true }),
  renderForm: renderProfileForm,
};

export const renderPage = (pageContext) => renderCatalog(PROFILES, pageContext);
