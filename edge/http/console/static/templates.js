// Expert templates.

import { listModelNames } from "./api.js";
import { renderCatalog } from "./catalog.js";
import { h, setChildren } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { createButton, createCard, createDisclosure } from "./widgets.js";

const ROLES = [[null, "By its place in the list"], "primary", "fallback", "always"];
const SIGNALS = [["confidence", "The primary is unsure"], ["agreement", "Two primaries disagree"]];
const THINKING_MODES = [[null, "As the model has it"], [true, "On"], [false, "Off"]];
const MULTILINE_OPTIONS = { blank: [], parse: (text) => text.split("\n").filter(Boolean), format: (lines) => lines.join("\n") };

/** One control for two keys of `object`, written as model@endpoint. */
export function createModelField(object, [modelKey, endpointKey], path, label, options) {
  const joined = {
    get [modelKey]() {
      return [object[modelKey], object[endpointKey]].filter(Boolean).join("@");
    },
    set [modelKey](name) {
      const [, model = name, endpoint = null] = name?.match(/^(.+)@([^@]+)$/) ?? [];
      Object.assign(object, { [modelKey]: model, [endpointKey]: endpoint });
    },
  };
  return createFieldFactory(joined, path).text(modelKey, label, options);
}

export const createAgentMemoryFields = (field) => [
  field.checkbox("agent_cache", "Cache for agents", "Serve repeated tool turns from the cache"),
  field.checkbox("agent_graphrag", "Knowledge for agents", "Add facts from the graph to tool turns"),
  field.checkbox("agent_ingest", "Learn from agents", "Remember what finished turns found"),
];

function renderExperts(template, categories, suggestions) {
  const element = h(".stack");

  function applyEdit(edit) {
    edit();
    renderCards();
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function renderModelRow(category, models, model, index) {
    const path = `experts.${category}.models[${index}]`;
    const name = createModelField(model, ["model", "endpoint"], "", "Model", { suggestions, blank: "" });
    name.querySelector("input").name = path;
    const removeButton = createButton("Remove model", () => applyEdit(() => models.splice(index, 1)));
    return h(".fields", name, createFieldFactory(model, `${path}.`).select("role", "Role", ROLES), h(".row.foot", removeButton));
  }

  function renderExpert([category, expert]) {
    const field = createFieldFactory(expert, `experts.${category}.`);
    const addButton = createButton("Add model", () => applyEdit(() => expert.models.push({ model: "" })), "small");
    const removeButton = createButton("Remove expert", () => applyEdit(() => delete template.experts[category]), "small.danger");
    return createCard(
      [`Expert: ${category}`, addButton, removeButton],
      expert.models.map((model, index) => renderModelRow(category, expert.models, model, index)),
      !expert.models.length && h("p.soft", "No model is pinned, so the request's tier picks one."),
      field.textarea("system_prompt", "System prompt", { blank: "" }),
      createDisclosure(
        "More settings",
        h(
          ".fields",
          field.number("context_window", "Context window", { placeholder: "The model's own" }),
          field.select("thinking_mode", "Thinking", THINKING_MODES),
          field.select("escalate_on", "Escalate when", [[null, "As the template has it"], ...SIGNALS]),
          field.list("tools", "Tools", { placeholder: "Whichever suit the request" }),
          field.textarea("description", "What the planner reads about it", { blank: "", placeholder: categories[category] }),
          field.textarea("examples", "Requests that belong here", { ...MULTILINE_OPTIONS, hint: "One on each line" }),
        ),
      ),
    );
  }

  function renderCards() {
    const newExpert = {};
    const unused = Object.keys(categories).filter((category) => !Object.hasOwn(template.experts, category));
    const addExpert = () => {
      if (!newExpert.category) throw new Error("Name the new expert's category first.");
      applyEdit(() => (template.experts[newExpert.category] ??= { models: [] }));
    };
    const name = createFieldFactory(newExpert).text("category", "Another expert", { suggestions: unused, placeholder: "Category" });
    setChildren(element, Object.entries(template.experts).map(renderExpert), createCard(null, h(".fields", name, h(".row.foot", createButton("Add expert", addExpert)))));
  }

  renderCards();
  return element;
}

async function renderTemplateForm(template, { data, categories }) {
  const suggestions = (await listModelNames()).filter((name) => name !== "auto" && !data.some((entry) => entry.name === name));
  const field = createFieldFactory(template);
  return [
    createCard(
      "Planner and judge",
      h(
        ".fields",
        field.text("planner_model", "Planner model", { suggestions, placeholder: "role:planner" }),
        field.text("judge_model", "Judge model", { suggestions, placeholder: "role:generator" }),
        field.number("max_agentic_rounds", "Maximum rounds", { blank: 3, placeholder: "3", hint: "A number, or unlimited" }),
        field.select("escalate_on", "Escalate when", SIGNALS),
        field.text("description", "Description", { blank: "", fullWidth: true }),
        field.textarea("planner_prompt", "Planner prompt"),
        field.textarea("judge_prompt", "Judge prompt", { hint: "With a prompt, the judge writes every answer" }),
      ),
    ),
    renderExperts(template, categories, suggestions),
    createCard(
      "Context and memory",
      h(
        ".fields",
        field.checkbox("enable_cache", "Answer cache", "Read it and write to it"),
        field.checkbox("enable_graphrag", "Knowledge graph", "Read it and write to it"),
        field.checkbox("learn_from_answers", "Share learned answers", "Among all of the owner's end users"),
        field.checkbox("enable_web_research", "Web research", "When search is set up"),
        field.checkbox("force_think", "Always think", "Turn on the models' reasoning"),
        createAgentMemoryFields(field),
      ),
      h(
        ".fields",
        field.number("history_max_turns", "Maximum turns of history", { blank: 0, hint: "0 for the default" }),
        field.number("graphrag_max_chars", "Maximum characters from the graph", { blank: 0, hint: "0 for the default" }),
      ),
    ),
  ];
}

const TEMPLATES = {
  page: "templates",
  title: "Templates",
  noun: "template",
  description: "A template names a team's experts, and who plans and judges their work.",
  getSummary: (template) => template.description || Object.keys(template.experts).join(", "),
  columns: [
    ["Experts", (template) => Object.keys(template.experts).length, "number"],
    ["Planner", (template) => template.planner_model ?? "role:planner", "short.wide-only"],
    ["Judge", (template) => template.judge_model ?? "role:generator", "short.wide-only"],
  ],
  createBlank: () => ({ experts: { general: { models: [] } }, enable_cache: true, enable_graphrag: true, enable_web_research: true }),
  renderForm: renderTemplateForm,
};

export const renderPage = (pageContext) => renderCatalog(TEMPLATES, pageContext);
