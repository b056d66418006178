// Making, listing and revoking invites. The one that was made last is kept in memory alone, for the join line.

import { get, path, post, remove } from "./api.js";
import { attempt } from "./connection.js";
import { h } from "./dom.js";
import { clock } from "./format.js";
import { badge, name, names } from "./widgets.js";

let made = null; // the answer that held it
let listed = [];

/** The invite for the join line, unless it can no longer admit a worker. */
export function usableInvite() {
  const now = listed.find((invite) => invite.id === made?.id);
  return now?.revoked || now?.expired ? null : made;
}

/** `seconds` is null for one that never expires. */
export async function makeInvite(seconds, url) {
  made = await post("invites", { expires_in: seconds, url: url || undefined });
}

export async function loadInvites(signal) {
  listed = (await get("invites", signal)).data;
}

/** What the operator should know of the line's invite, or of why it has left the line. */
export function inviteNotes() {
  if (!made) return null;
  if (!usableInvite()) return h("p.notice", {}, "The line's invite has expired or was revoked. Make another.");
  const until = made.expires ? `until ${clock(made.expires)}` : "until it is revoked";
  return [
    h(
      "p.muted",
      {},
      [h("code", {}, made.id), " admits workers at ", name(made.url), ` ${until}. `],
      "Keep the line secret, since workers can read prompts. It is not shown again after a reload.",
    ),
    made.notes.map((note) => h("p.notice", { key: note }, note)),
  ];
}

/** Newest first. `changed` is called after a revocation. */
export function inviteList(changed) {
  const row = (invite) => {
    const { id, url, created, expires, expired, revoked } = invite;
    const members = [...invite.workers, ...invite.relays];
    const onclick = () => attempt(() => revoke(id, members)).then(changed);
    const end = revoked ? "" : expires ? `, ${expired ? "expired" : "expires"} ${clock(expires)}` : ", never expires";
    return h(
      "li",
      { key: id },
      h(
        "div",
        {},
        h("div.line", {}, h("code", {}, id), badge(revoked ? "revoked" : expired ? "expired" : "active")),
        h("div.muted", {}, "For ", name(url), `, made ${clock(created)}${end}`),
        members.length > 0 && h("div.muted", {}, "Used by ", names(members)),
      ),
      !revoked && h("button.small", { type: "button", onclick, "aria-label": `Revoke ${id}` }, "Revoke"),
    );
  };
  return listed.length > 0 && h("ul.invites", { "aria-label": "Invites" }, listed.toReversed().map(row));
}

async function revoke(id, members) {
  const loss = members.length ? ` This removes ${members.join(", ")} from the cluster at once.` : "";
  if (!confirm(`Revoke ${id}?${loss} It cannot be undone.`)) return;
  await remove(path`invites/${id}`);
  await loadInvites();
}
