// The panel that holds one job or batch, over its list.

import { dropAge } from "./connection.js";
import { h, render } from "./dom.js";
import { amend, current } from "./route.js";

const dialog = document.getElementById("drawer");
const body = dialog.querySelector(".body");
const banner = document.getElementById("trouble");
let running = null;
let shown = null; // its id

const leave = () => amend({ open: null });
dialog.querySelector("header button").onclick = leave;
dialog.onpointerdown = (event) => event.target === dialog && event.offsetX < 0 && leave();
// By Escape. The event comes late, when the address may already name something else to open.
dialog.onclose = () => running && !dialog.open && current().params.open === shown && leave();

/** `show(id, element, signal)` keeps the element up to date. */
export function openDrawer(id, show) {
  running?.abort();
  running = new AbortController();
  shown = id;
  render(dialog.querySelector("h2"), id);
  render(body, h("p.muted", { key: "loading" }, "Loading…"));
  dropAge(body);
  dialog.querySelector("header").append(banner); // on a phone, the drawer covers the whole page
  if (!dialog.open) dialog.showModal();
  show(id, body, running.signal);
}

export function closeDrawer() {
  running?.abort();
  running = null;
  dialog.close();
  if (dialog.contains(banner)) document.querySelector("main").before(banner);
}

/** For when the focused button is about to go. */
export function focusDrawer() {
  dialog.querySelector("header button").focus();
}
