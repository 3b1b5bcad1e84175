// Polls the router, asks for a key when it must, and draws the panels.

import { offerLabels, restoreChoices, saveChoices } from "./choices.js";
import { counted } from "./draw.js";
import { panels } from "./panels.js";
import { patch } from "./patch.js";

const POLL_MS = 2000;
const ROUTES = ["jobs", "spend", "calls", "runs", "history"];
const element = (id) => document.getElementById(id);
const main = document.querySelector("main");
const data = {};
let timer;

class Refused extends Error {}

function setStatus(text, tone, problem) {
  element("status").textContent = text;
  element("status").className = `pill ${tone}`;
  element("problem").textContent = problem ?? "";
  element("problem").hidden = !problem;
}

function showHealth({ problems, problem }) {
  const critical = problems.some(({ severity }) => severity === "critical");
  const listed = problems.length === 1 ? "1 problem" : `${problems.length} problems`;
  const why = problem && `Some figures are unknown. ${problem}`;
  if (problems.length) setStatus(listed, critical ? "bad" : "batch", why);
  else setStatus(problem ? "Degraded" : "All is well", problem ? "bad" : "good", why);
}

function draw() {
  if (main.hidden) return;
  const { replicas, version } = data.state;
  element("about").textContent = `policy v${version} · ${replicas ? counted(replicas, "replica") : "replicas unknown"}`;
  offerLabels(data.spend?.report?.label_names ?? []);
  for (const [id, panel] of Object.entries(panels)) {
    patch(element(id), [panel(element(id).clientWidth, data)].flat(2).filter(Boolean));
  }
  for (const button of document.querySelectorAll("[data-step]")) {
    const { form, dataset } = button;
    button.disabled = dataset.step < 0 ? form.elements.page.value === "1" : !data[form.dataset.route]?.more;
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

// A route's query is the form of the same name.
const formOf = (route) => document.querySelector(`form[data-route=${route}]`) ?? undefined;
const address = (route) => `dashboard/${route}?${new URLSearchParams(new FormData(formOf(route)))}`;

async function read(url) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(url, {
    headers: key ? { authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(6000),
  });
  const body = await response.json();
  if (response.status === 401 || response.status === 403) throw new Refused(key ? body.error.message : "");
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

async function refresh(route) {
  const url = address(route);
  const body = await read(url).catch((error) => ({ problem: error.message }));
  if (url !== address(route)) return; // the reader has chosen again meanwhile
  const page = formOf(route)?.elements.page;
  if (page?.value > 1 && body[route]?.length === 0) {
    // The reader has clicked past the last page, or the list has shrunk.
    page.value -= 1;
    return refresh(route);
  }
  data[route] = body;
}

async function poll() {
  clearTimeout(timer);
  try {
    data.state = await read("dashboard/state");
    element("sign-in").hidden = true;
    main.hidden = false;
    showHealth(data.state);
    draw();
    Promise.all(ROUTES.map(refresh)).then(draw);
  } catch (error) {
    if (error instanceof Refused) return askForKey(error.message);
    setStatus("Offline", "bad", `The router does not answer, so these figures are old. ${error.message}`);
  }
  timer = setTimeout(poll, POLL_MS);
}

for (const form of document.querySelectorAll("form[data-route]")) {
  const show = (page) => {
    if (form.elements.page) form.elements.page.value = Math.max(1, page);
    saveChoices();
    refresh(form.dataset.route).then(draw);
  };
  form.addEventListener("change", () => show(1));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    show(Number(form.elements.page?.value) + Number(event.submitter?.dataset.step));
  });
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
addEventListener("hashchange", restoreChoices);
restoreChoices();
poll();
