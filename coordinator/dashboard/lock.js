// Asking for the API key.

import { get, key } from "./api.js";
import { show } from "./connection.js";
import { render } from "./dom.js";

const form = document.getElementById("key-form");
const input = document.getElementById("key");
const complaint = document.getElementById("key-error");
const forget = document.getElementById("forget-key");

forget.hidden = !key.get();
forget.onclick = () => {
  sessionStorage.clear(); // the key, and the playground's run
  location.reload(); // which also drops all that the key has shown
};

/** Resolves once the coordinator has accepted a key. */
export function unlock() {
  render(complaint, key.get() && "The coordinator no longer accepts the key that this tab had.");
  key.forget();
  show("Locked");
  forget.hidden = true;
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

async function tryKey(value) {
  if (!/^[!-~]+$/.test(value)) return "A key is printable ASCII, without spaces.";
  key.set(value);
  try {
    await get("v1/models");
    return null;
  } catch (error) {
    key.forget();
    return error.status === 401 ? "That key is wrong." : error.message;
  }
}
