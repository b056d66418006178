// A list's form of filters, whose values live in the address.

import { h, render } from "./dom.js";
import { count } from "./format.js";
import { amend } from "./route.js";

const TYPING = 250; // milliseconds
let timer = null; // while the form is ahead of the address

export function bindFilters(form) {
  const apply = () => {
    timer = null;
    if (form.checkVisibility()) amend({ ...Object.fromEntries(new FormData(form)), after: null });
  };
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = (event) => {
    clearTimeout(timer);
    timer = setTimeout(apply, event.target.name === "search" ? TYPING : 0);
  };
}

export function fillFilters(form, params) {
  if (timer !== null) return;
  for (const field of form.querySelectorAll("[name]")) {
    const value = params[field.name] ?? "";
    if (field.type === "radio") field.checked = field.value === value;
    else if (field.value !== value) field.value = value;
  }
}

export function drawStatuses(form, statuses, counts = {}) {
  const choice = (status) =>
    h(
      "label",
      { key: status },
      h("input", { type: "radio", name: "status", value: status }),
      status || "all",
      status in counts && h("span.number", {}, ` ${count(counts[status])}`),
    );
  render(form.querySelector(".choices"), ["", ...statuses].map(choice));
}
