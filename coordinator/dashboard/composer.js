// The playground's form: what it offers for each model, what it keeps through a reload, and the request that it makes.

import { exactNumber, get, parseExactly, query } from "./api.js";
import { h, render } from "./dom.js";
import { options } from "./widgets.js";

const DRAFT = "towline-draft"; // in the tab's storage, the value of each field
// For a model that recommends nothing else. Null leaves a setting out.
const SAMPLING = { temperature: 0.7, top_p: null, top_k: null, min_p: null, repetition_penalty: null };
const COMPLETION_TOKENS = 128;
const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "The weather in a city now.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

export const form = document.querySelector("#playground-view form");
export const fields = form.elements;
let models = null; // as the coordinator last listed them
let examined = ""; // the name and weights whose chat template has been looked for

restore();
form.addEventListener("input", save);
form.addEventListener("input", adapt);
// The browser cannot point at a field that is folded away.
form.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
fields.example.onclick = () => {
  fields.tools.value = JSON.stringify([EXAMPLE_TOOL], null, 2);
  fields.tools.setSelectionRange(0, 0); // or only its closing brackets would show
  fields.tools.focus();
  save();
  adapt();
};

export function isChat() {
  return fields.kind.value === "chat";
}

export function clearPrompt() {
  fields.prompt.value = "";
  save();
}

/** The coordinator lists those that have workers first. */
export async function offerModels(listed, signal) {
  models = listed;
  const names = models.map((model) => model.id);
  const known = [...fields.model.options].map((option) => option.value).filter((name) => names.includes(name));
  // Reordering them would move the user's choice.
  render(
    fields.model,
    names.length ? options([...new Set([...known, ...names])]) : h("option", { value: "" }, "The first to join"),
  );
  adapt();
  const model = fields.model.value;
  const weights = `${model} ${models.find((each) => each.id === model)?.system_fingerprint}`; // a name can move
  if (weights === examined || !model) return;
  const { chat_template: template } = await get(`tokenizer_info?${query({ model })}`, signal);
  examined = weights;
  fields.kind.options[0].disabled = !template;
  if (!template) fields.kind.value = "completion";
  adapt();
}

/** The request for a chat of these messages or, if there are none, for a completion of the prompt. */
export async function makeRequest(messages) {
  models ??= (await get("v1/models")).data;
  const alternatives = number("alternatives");
  const ofKind = messages
    ? { ...chatFields(messages), logprobs: true, top_logprobs: alternatives, max_tokens: number("max_tokens") }
    : { prompt: fields.prompt.value, logprobs: alternatives, max_tokens: number("max_tokens") ?? COMPLETION_TOKENS };
  const sampling = Object.entries(defaultSampling()).map(([name, value]) => [name, number(name) ?? value]);
  const given = Object.entries({ model: fields.model.value || null, ...ofKind, seed: number("seed") });
  return Object.fromEntries([...given, ...sampling].filter(([, value]) => value !== null));
}

function chatFields(messages) {
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const tools = readTools();
  return {
    messages: [...system, ...messages],
    ...(tools.length > 0 && { tools, tool_choice: fields.tool_choice.value }),
    reasoning_effort: fields.thinking.value || null,
  };
}

function readTools() {
  try {
    return fields.tools.value.trim() ? [parseExactly(fields.tools.value)].flat() : [];
  } catch (error) {
    fields.tools.closest("details").open = true;
    throw new Error(`The tools are not valid JSON: ${error.message}.`);
  }
}

function defaultSampling() {
  const chosen = models?.find((model) => model.id === fields.model.value) ?? (models?.length === 1 && models[0]);
  return { ...SAMPLING, ...chosen?.recommended_sampling };
}

function number(name) {
  const text = fields[name].value.trim();
  return text === "" ? null : /^-?\d+$/.test(text) ? exactNumber(String(BigInt(text))) : Number(text);
}

/** Shows what an empty field stands for, and puts the output above a chat's prompt or below a completion's. */
function adapt() {
  for (const [name, value] of Object.entries(defaultSampling())) fields[name].placeholder = value ?? "off";
  fields.max_tokens.placeholder = isChat() ? "no limit" : COMPLETION_TOKENS;
  const inUse = [fields.system.value.trim() && "system prompt", fields.tools.value.trim() && "tools"].filter(Boolean);
  render(form.querySelector(".in-use"), inUse.length > 0 && `in use: ${inUse.join(", ")}`);
  fields.example.hidden = inUse.includes("tools"); // it would replace them
  if (form.dataset.kind === fields.kind.value) return;
  form.dataset.kind = fields.kind.value;
  form.querySelector(".prompt-bar")[isChat() ? "before" : "after"](document.getElementById("answer"));
}

function save() {
  const values = [...fields].filter((field) => field.name && field.localName !== "button");
  sessionStorage.setItem(DRAFT, JSON.stringify(Object.fromEntries(values.map((field) => [field.name, field.value]))));
}

function restore() {
  const draft = JSON.parse(sessionStorage.getItem(DRAFT)) ?? {};
  if (draft.model) render(fields.model, options([draft.model]));
  for (const [name, value] of Object.entries(draft)) if (fields[name]) fields[name].value = value;
  adapt();
}
