// Submits the review's forms one at a time, and replaces the page's content with each response.
// A navigation would be cancelled by the next key press, and would lose the keys pressed during it.
"use strict";

const SHORTCUTS = ["a", "r", "s", "u"];
const keyBuffer = [];
const inputStatus = document.getElementById("input-status");
const undoFormReady = refreshUndoForm().catch(console.error);
let isBusy = false;
let warning = "";

function showStatus() {
  const buffered = keyBuffer.length ? `Keys waiting: ${keyBuffer.join(" ")}.` : "";
  inputStatus.textContent = `${warning} ${buffered}`.trim();
}

function dropBufferedKeys(cause) {
  if (keyBuffer.length) warning += ` Keys not applied, because ${cause}: ${keyBuffer.splice(0).join(" ")}.`;
}

function getTriple(selector) {
  return document.querySelector(`${selector}[data-triple]`)?.dataset.triple;
}

// A copied or older address has another undo stack, so each request sends this tab's own.
function getLastChangeId() {
  return sessionStorage.getItem("lastChangeId") ?? "";
}

async function fetchPage(address, method) {
  const url = new URL(address);
  url.searchParams.set("last", getLastChangeId());
  const response = await fetch(url, { method });
  if (method === "POST" && response.redirected) {
    sessionStorage.setItem("lastChangeId", new URL(response.url).searchParams.get("last") ?? "");
  }
  return { response, page: new DOMParser().parseFromString(await response.text(), "text/html") };
}

async function refreshUndoForm() {
  const container = document.getElementById("undo-container");
  if (!container || container.dataset.last === getLastChangeId()) return;
  container.replaceChildren();
  const { page } = await fetchPage(location.href, "GET");
  container.replaceWith(page.getElementById("undo-container") ?? "");
}

async function loadPage(address, method) {
  const { response, page } = await fetchPage(address, method);
  if (!page.querySelector("main")) throw new Error(response.statusText);
  for (const selector of ["title", ".model", "main"]) {
    document.querySelector(selector).replaceWith(page.querySelector(selector));
  }
  document.querySelector("main [role=alert], .in-hand h3")?.scrollIntoView({ block: "nearest" });
  if (method === "POST" && !response.redirected) return; // an error page, which has no GET address
  if (response.url !== location.href) history.pushState(null, "", response.url);
  if (response.status === 202) await loadPage(response.url, "GET"); // the server waits before a 202
}

async function activate(control) {
  const advances = control.matches(".in-hand [aria-keyshortcuts]");
  const expectedTriple = getTriple(".match");
  try {
    await (control.form ? loadPage(control.form.action, "POST") : loadPage(control.href, "GET"));
  } catch {
    warning = "The explorer does not answer, so the last action may not be saved. Reload the page to check.";
    return dropBufferedKeys("the request failed");
  }
  if (document.querySelector("main [role=alert]")) dropBufferedKeys("of the message above");
  if (advances && keyBuffer[0] !== "u" && getTriple(".in-hand h3") !== expectedTriple) {
    dropBufferedKeys("the next fact changed");
  }
}

async function processInput(control) {
  isBusy = true;
  warning = "";
  showStatus();
  if (control) await activate(control);
  await undoFormReady;
  while (keyBuffer.length) {
    control = document.querySelector(`main [aria-keyshortcuts="${keyBuffer[0]}"]`);
    if (!control) {
      dropBufferedKeys(keyBuffer[0] === "u" ? "this tab has nothing to undo" : "no fact is shown");
      break;
    }
    keyBuffer.shift();
    showStatus();
    await activate(control);
  }
  isBusy = false;
  showStatus();
}

document.addEventListener("keydown", (event) => {
  const key = getShortcut(event);
  if (!SHORTCUTS.includes(key)) return;
  event.preventDefault();
  keyBuffer.push(key);
  if (isBusy) showStatus();
  else processInput();
});
document.addEventListener("click", (event) => {
  const control = event.target.closest("main :is(a, button)");
  if (control && isBusy) {
    event.preventDefault(); // it holds the state from before the pending request
    warning = "A click was ignored, because the previous action was still in progress.";
    showStatus();
  } else if (control?.matches("[method=post] button, [aria-keyshortcuts]")) {
    event.preventDefault();
    processInput(control);
  }
});
addEventListener("popstate", () => location.hash || location.reload());
addEventListener("beforeunload", (event) => keyBuffer.length && event.preventDefault());
