// Polls the router's state, asks for a key when it must, and draws the panels.

import { panels } from "./panels.js";

const POLL_MS = 2000;
const element = (id) => document.getElementById(id);
const main = document.querySelector("main");
let state = null;
let timer;

function setStatus(text, tone, problem) {
  element("status").textContent = text;
  element("status").className = `pill ${tone}`;
  element("problem").textContent = problem ?? "";
  element("problem").hidden = !problem;
}

function draw() {
  if (main.hidden) return;
  const replicas = `${state.replicas} ${state.replicas === 1 ? "replica" : "replicas"}`;
  element("about").textContent = `policy v${state.version} · ${replicas}`;
  for (const [id, panel] of Object.entries(panels)) {
    element(id).replaceChildren(...[panel(element(id).clientWidth, state)].flat());
  }
}

function askForKey(message) {
  sessionStorage.removeItem("key");
  main.hidden = true;
  element("sign-in").hidden = false;
  element("key-error").textContent = message;
  element("key").focus();
  setStatus("Locked", "quiet");
}

async function poll() {
  clearTimeout(timer);
  const key = sessionStorage.getItem("key");
  try {
    const response = await fetch("dashboard/state", {
      headers: key ? { authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(10000),
    });
    const body = await response.json();
    if (response.status === 401 || response.status === 403) {
      return askForKey(key ? body.error.message : "");
    }
    if (!response.ok) throw new Error(body.error.message);
    state = body;
    element("sign-in").hidden = true;
    main.hidden = false;
    setStatus(state.problem ? "Degraded" : "Live", state.problem ? "bad" : "good", state.problem);
    draw();
  } catch (error) {
    setStatus("Offline", "bad", `The router does not answer, so these figures are old. ${error.message}`);
  }
  timer = setTimeout(poll, POLL_MS);
}

element("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = element("key").value.trim();
  element("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey("A key has only printable ASCII characters.");
  sessionStorage.setItem("key", key);
  poll();
});
addEventListener("resize", draw);
poll();
