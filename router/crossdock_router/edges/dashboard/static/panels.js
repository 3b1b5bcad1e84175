// What each card shows, by its id. A panel takes the card's width and the state.

import { chart } from "./chart.js";
import { bar, count, dollars, empty, html, quiet, seconds, sum } from "./draw.js";
import { flow } from "./flow.js";

const rows = (items) => html("ol", { class: "rows" }, items.map((item) => html("li", {}, item)));
const spread = (...parts) => html("div", { class: "spread" }, parts);
const pill = (text, tone = "quiet") => html("span", { class: `pill ${tone}` }, text);

function tiles(width, state) {
  const { health, report, goal } = state;
  const p95 = health?.first_token_p95;
  const work = (state.flows ?? []).filter((flow) => flow.kind === "work");
  const tile = (name, figure, note, tone = "") =>
    html("div", { class: "card" }, quiet(name), html("div", { class: `figure ${tone}` }, figure), quiet(note));
  const verdict = goal && p95 ? (p95 <= goal ? "good" : "bad") : "";
  return [
    tile("First token, p95", seconds(p95), goal ? `goal ${seconds(goal)}` : "no goal set", verdict),
    tile("Tokens", health ? count(sum(work, "tokens")) : "–", "last 5 minutes"),
    tile(
      "Errors",
      health ? count(health.errors) : "–",
      health ? `of ${count(health.calls)} calls and lines` : "",
      health?.errors ? "bad" : "",
    ),
    tile("Job lines left", count(state.waiting[2]), "in all active jobs"),
    tile("Spend", dollars(report?.total_usd), `${dollars(report?.savings_usd)} saved by routing`),
  ];
}

function costs(width, state) {
  const all = state.report?.rows ?? [];
  const find = (pool, kind) => all.find((row) => row.group.pool === pool && row.kind === kind);
  const dearest = Math.max(...all.map((row) => (row.kind === "work" && row.usd_per_million_tokens) || 0));
  return rows(
    state.pools.map(({ name, roles }) => {
      const work = find(name, "work");
      const rate = work?.usd_per_million_tokens;
      const lines = ["work", "reread", "preempted", "idle"]
        .filter((kind) => find(name, kind))
        .map((kind) => `${kind} ${dollars(find(name, kind).usd)}`);
      return [
        spread(html("strong", {}, name), html("span", { class: "figure" }, work ? dollars(rate) : "–")),
        bar([rate / dearest, roles.includes("interactive") ? "interactive" : "batch"]),
        quiet(lines.join(" · ") || "no work yet"),
      ];
    }),
  );
}

function outlook(job, now) {
  if (job.ended) return html("span", { class: job.status === "completed" ? "good" : "bad" }, job.status);
  if (job.paused || job.status !== "in_progress") return job.paused ? "paused" : job.status;
  const due = `due in ${seconds(Math.max(0, job.deadline_at - now))}`;
  if (job.waiting) return html("span", { class: "bad" }, `waiting: ${job.waiting}`);
  if (job.estimated_finish_at === null) return due;
  const tone = job.estimated_finish_at > job.deadline_at ? "bad" : "";
  const left = seconds(Math.max(1, job.estimated_finish_at - now));
  return html("span", { class: tone }, `ends in about ${left} · ${due}`);
}

function jobs(width, state) {
  if (!state.jobs?.length) return empty(state.jobs ? "No jobs yet." : "Unknown without Redis.");
  return rows(
    state.jobs.map((job) => [
      spread(
        html(
          "span",
          { class: "tags" },
          html("code", { title: job.id }, `batch_…${job.id.slice(-8)}`),
          job.eval && pill(`eval on ${job.pool}`, "batch"),
          job.tenant && pill(job.tenant),
          Object.entries(job.labels).map(([name, value]) => pill(`${name}=${value}`)),
        ),
        quiet([
          `${job.completed.toLocaleString("en")} of ${job.total.toLocaleString("en")}`,
          job.failed ? `, ${count(job.failed)} failed · ` : " · ",
          outlook(job, state.now),
        ]),
      ),
      bar([job.completed / job.total, job.ended ? "good" : "batch"], [job.failed / job.total, "bad"]),
    ]),
  );
}

function history(width, state) {
  if (!state.history) return empty("Unknown without Redis.");
  return rows(
    state.history.map((version) => [
      spread(
        html(
          "span",
          { class: "tags" },
          html("strong", {}, `v${version.version}`),
          pill(version.source, version.source === "guard" ? "bad" : "quiet"),
          version.source !== "file" && version.note,
        ),
        quiet(`${version.author}, ${seconds(Math.max(1, state.now - version.at))} ago`),
      ),
      version.changes.slice(0, 2).map((change) => quiet(change)),
      version.changes.length > 2 && quiet(`and ${version.changes.length - 2} more`),
    ]),
  );
}

export const panels = {
  tiles,
  flow,
  costs,
  jobs,
  history,
  "first-token": (width, state) =>
    chart(width, state, {
      title: "First-token time against its goal",
      series: [
        { field: "p50", name: "median", tone: "faint" },
        { field: "p95", name: "p95", tone: "interactive" },
      ],
      format: seconds,
      least: 0.01,
      goal: state.goal,
    }),
  queues: (width, state) =>
    chart(width, state, {
      title: "Queue depth",
      series: [
        { field: "lines", name: "job lines", tone: "batch", area: true },
        { field: "batch", name: "batch calls", tone: "good" },
        { field: "interactive", name: "interactive calls", tone: "interactive" },
      ],
      format: count,
      least: 4,
    }),
};
