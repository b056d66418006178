// Whether the coordinator answers, shown in the header and in a banner.

import { Unreachable } from "./api.js";
import { h, render } from "./dom.js";
import { clock } from "./format.js";

const outcomes = new Map(); // of each poll's last round: its error, or null
let heard = null;

/** Sends "locked" when the coordinator wants a key. */
export const connection = new EventTarget();

/** An `outcome` of undefined says that its source has stopped asking. */
export function report(source, outcome) {
  if (outcome === undefined) return void outcomes.delete(source);
  if (outcome?.status === 401) return void connection.dispatchEvent(new Event("locked"));
  if (outcome === null) {
    heard = Date.now() / 1000;
    for (const [other, error] of outcomes) if (error instanceof Unreachable) outcomes.delete(other);
  }
  outcomes.set(source, outcome);
  const errors = [...outcomes.values()].filter(Boolean);
  if (errors.some((error) => error instanceof Unreachable)) {
    const age = heard ? ` What you see is from ${clock(heard)}.` : "";
    show("Unreachable", h("strong", {}, "The coordinator cannot be reached."), `${age} Trying again…`);
  } else {
    show(errors.length ? "Error" : "Live", errors[0]?.message);
  }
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
