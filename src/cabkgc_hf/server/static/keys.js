// Conveniences only: every page works with its links and forms alone.
"use strict";

const box = document.querySelector(".search input[name=q]");
const matches = document.getElementById("matches");
let searching = new AbortController();

function closeMatches() {
  searching.abort();
  matches.replaceChildren();
}

async function showMatches() {
  if (!box.value.trim()) return closeMatches();
  searching.abort();
  const { signal } = (searching = new AbortController());
  try {
    const response = await fetch(`${matches.dataset.address}&q=${encodeURIComponent(box.value)}`, { signal });
    if (!response.ok) throw new Error(response.statusText);
    matches.innerHTML = await response.text(); // the server has escaped every name
  } catch {
    if (!signal.aborted) matches.innerHTML = '<p class="card note padded">The explorer does not answer. Is it running?</p>';
  }
}

function moveAmongMatches(event) {
  const stops = [box, ...matches.querySelectorAll("a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    stops.at((stops.indexOf(event.target) + step) % stops.length).focus();
  } else if (event.key === "Escape") {
    box.focus();
    closeMatches();
  } else if (event.key.length === 1 || event.key === "Backspace") {
    box.focus(); // so that typing goes on
    event.stopPropagation();
  }
}

function getShortcut(event) {
  const isTyping = event.target.matches("input");
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return null;
  return event.key.toLowerCase();
}

function followShortcut(event) {
  const key = getShortcut(event);
  if (key === "/") box.select();
  else if (key === " " && event.target.matches("[role=checkbox]")) event.target.click();
  else return;
  event.preventDefault();
}

function noteOpenRows() {
  const rows = [...document.querySelectorAll("details.answer")];
  const open = rows.flatMap((row, place) => (row.open ? [place + 1] : []));
  const address = new URL(location);
  address.searchParams.delete("open");
  if (String(open) !== "1") for (const row of open.length ? open : [0]) address.searchParams.append("open", row);
  history.replaceState(null, "", address);
}

async function waitForWork(progress) {
  for (;;) {
    try {
      const response = await fetch(location.href);
      if (response.status !== 202) return location.reload();
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      progress.textContent = page.getElementById("progress").textContent;
    } catch {
      progress.textContent = "The explorer does not answer. Trying again.";
      await new Promise((resolve) => setTimeout(resolve, 1500));
    }
  }
}

box.addEventListener("input", showMatches);
box.form.addEventListener("keydown", moveAmongMatches);
document.addEventListener("keydown", followShortcut);
document.addEventListener("focusin", (event) => box.form.contains(event.target) || closeMatches());
for (const row of document.querySelectorAll("details.answer")) row.addEventListener("toggle", noteOpenRows);
document.addEventListener("click", (event) => box.form.contains(event.target) || closeMatches());
// Back may bring a page that the browser kept, from before a verdict.
addEventListener("pageshow", (event) => event.persisted && location.reload());
const progress = document.getElementById("progress");
if (progress) waitForWork(progress);
