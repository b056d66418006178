// Whose key the tab has, and asking for one.

import { get, key } from "./api.js";
import { show } from "./connection.js";
import { h, render } from "./dom.js";
import { current, link } from "./route.js";
import { name } from "./widgets.js";

const REJECTED = "towline-rejected"; // in the tab's storage, for the length of one reload

const form = document.getElementById("key-form");
const input = document.getElementById("key");
const complaint = document.getElementById("key-error");
const forget = document.getElementById("forget-key");
const wasRejected = !!sessionStorage.getItem(REJECTED);
sessionStorage.removeItem(REJECTED);
let caller = null; // as `GET /me` gave it. It changes only with a reload

forget.hidden = !key.get();
forget.onclick = () => startOver(false);

export function isOperator() {
  return caller?.role === "operator";
}

/** Asks the coordinator whose key this is. */
export async function identify() {
  caller = await get("me");
  document.body.dataset.role = caller.role;
  const whose = isOperator() ? "Operator" : [h("span.role", {}, "User "), h("b", {}, name(caller.user))];
  render(document.getElementById("caller"), key.get() && whose);
}

/** Resolves once the coordinator has accepted a key. If the tab holds anyone's data, it reloads instead. */
export function unlock() {
  show("Locked");
  if (caller || sessionStorage.length > 0) return new Promise(() => startOver(wasRejected || !!key.get()));
  render(complaint, wasRejected && "The coordinator no longer accepts the key that this tab had.");
  form.hidden = false;
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      const refusal = await tryKey(input.value.trim());
      render(complaint, refusal);
      if (refusal) return input.select();
      form.reset();
      form.hidden = true;
      forget.hidden = false;
      resolve();
    };
  });
}

/** Drops the key and all that came with it: the playground's runs, a search in the address, and what is on the page. */
function startOver(isRejected) {
  sessionStorage.clear();
  if (isRejected) sessionStorage.setItem(REJECTED, "yes");
  history.replaceState(null, "", link(current().view));
  location.reload();
}

async function tryKey(value) {
  if (!/^[!-~]+$/.test(value)) return "A key is printable ASCII, without spaces.";
  key.set(value);
  try {
    await identify();
    return null;
  } catch (error) {
    key.forget();
    if (error.status !== 401) return error.message;
    return value.startsWith("towline_invite") ? "That is an invite, which is only for workers." : "That key is wrong.";
  }
}
