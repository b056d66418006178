// Whether the coordinator answers, shown in the header and in a banner.

import { Unreachable } from "./api.js";
import { h, render } from "./dom.js";
import { clock } from "./format.js";

const refusals = new Map(); // of the sources whose last call the coordinator answered with an error
const loaded = new Map(); // when each element last got its data, in Unix seconds
let reachable = null;

/** Sends "locked" when the coordinator wants a key, and "restored" when it answers after an outage. */
export const connection = new EventTarget();

/** Records how a call for the data of `element` ended. `error` is null if it succeeded. */
export function report(source, error, element) {
  if (error?.status === 401) return void connection.dispatchEvent(new Event("locked"));
  const wasDown = reachable === false;
  reachable = !(error instanceof Unreachable);
  if (error && reachable) refusals.set(source, error);
  else refusals.delete(source);
  if (!error && element) loaded.set(element, Date.now() / 1000);
  showConnection();
  if (wasDown && reachable) connection.dispatchEvent(new Event("restored"));
}

/** For a source that has stopped asking. */
export function dropSource(source) {
  refusals.delete(source);
}

/** For an element that no longer holds data that can go out of date. */
export function dropAge(element) {
  loaded.delete(element);
}

export function showConnection() {
  if (reachable === null) return show("Connecting");
  const [refusal] = refusals.values();
  if (reachable) return show(refusal ? "Error" : "Live", refusal?.message);
  const front = document.querySelector("dialog[open]") ?? document.body;
  const times = [...loaded].filter(([it]) => front.contains(it) && it.checkVisibility()).map(([, time]) => time);
  const age = times.length ? ` What you see is from ${clock(Math.min(...times))}.` : "";
  show("Unreachable", h("strong", {}, "The coordinator cannot be reached."), `${age} Trying again…`);
}

export function show(state, ...trouble) {
  document.body.dataset.connection = state.toLowerCase();
  render(document.getElementById("connection"), state);
  render(document.getElementById("trouble"), trouble);
}

/** Does what a button asks. Its failure is shown in a dialog, because the user is waiting for it. */
export async function attempt(action) {
  try {
    await action();
  } catch (error) {
    alert(error.message);
  }
}
