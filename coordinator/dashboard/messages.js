// The parts of a chat as they are drawn: its messages, reasoning, tool calls and tools.

import { h } from "./dom.js";
import { clipped, count, plural } from "./format.js";

const FIRST_MESSAGES = 2; // the system prompt and the task
const LAST_MESSAGES = 98;
const MOST_CALLS = 64;

export function quote(label, text) {
  return h("div.quote", {}, label && h("span.label", {}, label), textBlock(text));
}

/** A request's messages. Of very many, those in the middle are left out. */
export function messageList(messages) {
  const names = new Map(messages.flatMap((it) => it.tool_calls || []).map((call) => [call.id, call.function.name]));
  const block = (message) => messageBlock(message, message.name ?? names.get(message.tool_call_id));
  const skipped = messages.length - FIRST_MESSAGES - LAST_MESSAGES;
  if (skipped <= 0) return messages.map(block);
  return [
    messages.slice(0, FIRST_MESSAGES).map(block),
    h("p.muted", {}, `${plural(skipped, "more message")} here.`),
    messages.slice(-LAST_MESSAGES).map(block),
  ];
}

export function reasoningBlock(body, open) {
  return h("details.reasoning", { open: open && "" }, h("summary", {}, "Reasoning"), body);
}

export function callList(calls) {
  const block = ({ function: { name, arguments: given } }) =>
    h(
      "div.call",
      {},
      h("span.label", {}, "call "),
      h("bdi.tool", {}, name),
      h("pre", {}, clipped(typeof given === "string" ? given : JSON.stringify(given ?? {}))),
    );
  return [
    calls.slice(0, MOST_CALLS).map(block),
    calls.length > MOST_CALLS && h("p.muted", {}, `And ${count(calls.length - MOST_CALLS)} more calls.`),
  ];
}

export function toolList(tools) {
  const row = ({ function: { name, description } }) =>
    h("li", {}, h("bdi.tool", {}, name), description && h("div.muted", { dir: "auto" }, clipped(description)));
  return h("details.tools", {}, h("summary", {}, plural(tools.length, "tool")), h("ul", {}, tools.map(row)));
}

function messageBlock(message, name) {
  const { role, content, tool_calls: calls } = message;
  const text = Array.isArray(content) ? content.map((part) => part.text).join("\n") : content;
  const reasoning = message.reasoning_content || message.reasoning || message.thinking;
  return h(
    "div.quote",
    { "data-role": role },
    h("span.label", {}, role !== "tool" ? role : name ? ["result of ", h("bdi.tool", {}, name)] : "result"),
    reasoning && reasoningBlock(textBlock(reasoning), false),
    text && textBlock(text),
    callList(calls || []),
  );
}

function textBlock(text) {
  return h("div.text", { dir: "auto" }, clipped(text));
}
