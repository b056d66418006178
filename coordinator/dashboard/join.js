// What to run when there are no workers.

import { key } from "./api.js";
import { attempt } from "./connection.js";
import { h } from "./dom.js";

const SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const LOOPBACK = /^(localhost|127\.[\d.]+|\[::1\])$/;

export function joinHelp(model = SMALL_MODEL) {
  const url = new URL(".", location).href.replace(/\/$/, "");
  const words = ["towline", "worker", "--coordinator", url, "--model", model];
  const command = words.map(quoted).join(" ");
  const copy = ({ currentTarget: button }) =>
    attempt(async () => {
      await navigator.clipboard.writeText(command);
      button.dataset.done = "";
      setTimeout(() => delete button.dataset.done, 2000);
    });
  return h(
    "section.panel.join",
    {},
    h("h2", {}, "No workers"),
    h("p", {}, "Run this on each machine that should hold a part of the model:"),
    h(
      "div.command",
      {},
      h("code", {}, command),
      navigator.clipboard && h("button", { type: "button", onclick: copy }, "Copy"),
    ),
    h(
      "ul.muted",
      {},
      h("li", {}, "To split the model over N workers, give each ", h("code", {}, "--stages N"), "."),
      (key.get() || !LOOPBACK.test(location.hostname)) &&
        h("li", {}, "If the coordinator has a join token, add ", h("code", {}, "--join-token-file FILE"), "."),
      LOOPBACK.test(location.hostname) &&
        h(
          "li",
          {},
          "This address works only here. For other machines, start the coordinator with ",
          h("code", {}, "--host"),
          ".",
        ),
    ),
  );
}

/** For a POSIX shell. Whoever submits a job chooses the model's name. */
function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replace(/\p{C}/gu, "").replaceAll("'", "'\\''")}'`;
}
