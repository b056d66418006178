// The panel that holds one job or batch, over its list.

import { render } from "./dom.js";
import { amend } from "./route.js";

const dialog = document.getElementById("drawer");
const body = dialog.querySelector(".body");
let running = null;

const leave = () => amend({ open: null });
dialog.querySelector("header button").onclick = leave;
dialog.onpointerdown = (event) => event.target === dialog && event.offsetX < 0 && leave();
dialog.onclose = () => running && !dialog.open && leave(); // by Escape

/** `show(id, element, signal)` keeps the element up to date. */
export function openDrawer(id, show) {
  running?.abort();
  running = new AbortController();
  render(dialog.querySelector("h2"), id);
  render(body);
  if (!dialog.open) dialog.showModal();
  show(id, body, running.signal);
}

export function closeDrawer() {
  running?.abort();
  running = null;
  dialog.close();
}

/** For when the focused button is about to go. */
export function focusDrawer() {
  dialog.querySelector("header button").focus();
}
