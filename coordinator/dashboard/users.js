// Whose each job and batch is, for an operator, who sees everyone's.

import { get, key, query } from "./api.js";
import { h, render } from "./dom.js";
import { isOperator } from "./lock.js";
import { poll } from "./poll.js";
import { amended } from "./route.js";
import { fact, name, options } from "./widgets.js";

const OPERATORS = "-"; // in the address, where an empty value means no filter. No user's name begins so
let users = []; // that have keys

/** A coordinator without keys has no users. */
function seesUsers() {
  return isOperator() && !!key.get();
}

/** Keeps the form's choice of users up to date. `chosen` may have lost their key, and still have jobs. */
export function offerUsers(form, chosen, signal) {
  const select = form.elements.user;
  const draw = () =>
    render(
      select,
      h("option", { value: "" }, "All users"),
      h("option", { value: OPERATORS }, "Operators"),
      options([...new Set([...users, chosen])].filter((user) => user && user !== OPERATORS)),
    );
  select.hidden = select.disabled = !seesUsers();
  if (!seesUsers()) return;
  draw();
  const load = async () => {
    users = (await get("keys", signal)).data.filter((each) => each.role === "user").map((each) => each.name);
    draw();
  };
  poll(load, 5, signal);
}

/** A list's query, with the filter by user. */
export function queryFor(user, params) {
  const filter = user && seesUsers() && (user === OPERATORS ? "user=" : query({ user }));
  return [query(params), filter].filter(Boolean).join("&");
}

/** With the user's column after the first two. */
export function withUserColumn(columns) {
  return seesUsers() ? columns.toSpliced(2, 0, ["User", "user"]) : columns;
}

export function userCell({ user }) {
  const href = amended({ user, after: null, open: null });
  return seesUsers() && h("td.user", {}, user ? h("a", { href }, name(user)) : h("span.muted", {}, "operator"));
}

export function userFact({ user }) {
  return seesUsers() && fact("User", user ? name(user) : h("span.muted", {}, "operator"));
}
