// Reloads the page if one of its files did not arrive. Chromium drops requests whenever the machine's network changes,
// as when a VPN or a container starts. This is no module, so that it runs first and needs no other file.

const MOST_RELOADS = 3;
const reloads = history.state?.reloads ?? 0;
let isIncomplete = false;

addEventListener("error", ({ target }) => (isIncomplete ||= !!target.matches?.("script, [rel=stylesheet]")), true);
addEventListener("load", () => {
  const retries = isIncomplete && reloads < MOST_RELOADS;
  history.replaceState({ reloads: retries ? reloads + 1 : 0 }, "");
  if (retries) setTimeout(() => location.reload(), 500 * reloads);
  else if (isIncomplete) document.getElementById("trouble").textContent = "A part of the page did not load. Reload it.";
});
