// What each card shows, by its id. A panel takes the card's width and the data, by route.

import { calls, runs } from "./calls.js";
import { chart } from "./chart.js";
import { ago, count, dollars, html, pill, quiet, rows, seconds, spread, sum, tags, unknown } from "./draw.js";
import { flow } from "./flow.js";
import { jobs } from "./jobs.js";
import { budgets, canaries, costs } from "./money.js";
import { pools } from "./pools.js";

function problems(width, { state }) {
  const problemRow = (problem) => [
    spread(
      tags(pill(problem.severity, problem.severity === "critical" ? "bad" : "batch"), html("strong", {}, problem.summary)),
      quiet(`since ${new Date(problem.since * 1000).toLocaleTimeString("en")}, ${ago(problem.since, state.now)}`),
    ),
    html(
      "dl",
      {},
      [["Cause", problem.cause], ["Affects", problem.affects], ["Next", problem.next_step]].map(([name, text]) => [
        html("dt", {}, name),
        html("dd", {}, text),
      ]),
    ),
  ];
  return state.problems.length > 0 && rows(state.problems, problemRow, ({ kind, subject }) => `${kind} ${subject}`);
}

function tiles(width, { state }) {
  const { health, report, goal } = state;
  const p95 = health?.first_token_p95;
  const work = (state.flows ?? []).filter((flow) => flow.kind === "work");
  const resumes = (report?.rows ?? []).filter((row) => row.kind === "reread");
  const tile = (name, figure, note, tone = "") =>
    html(
      "div",
      { class: "card" },
      quiet(name),
      html("div", { class: `figure ${tone}` }, health ? figure : "unknown"),
      quiet(health ? note : "without Redis"),
    );
  const verdict = goal && p95 ? (p95 <= goal ? "good" : "bad") : "";
  const saved = report?.savings_usd === null ? "this hour and the last" : `${dollars(report?.savings_usd)} saved by routing`;
  return [
    tile("First token, p95", p95 ? `≈ ${seconds(p95)}` : "–", goal ? `goal ${seconds(goal)}` : "no goal set", verdict),
    tile("Tokens", count(sum(work, "tokens")), "last 5 minutes"),
    tile("Errors, bad requests aside", count(health?.errors), `of ${count(health?.calls)} calls and lines`, health?.errors ? "bad" : ""),
    tile("Job lines left", count(state.waiting[2]), "in all active jobs"),
    tile("Tokens kept", count(sum(resumes, "kept_tokens")), `resumes: ${count(sum(resumes, "requests"))}`),
    tile("Spend", dollars(report?.total_usd), report?.total_usd === null ? report.notes[0] : saved),
  ];
}

function history(width, { history: page, state }) {
  if (!page?.history) return unknown(page);
  const versionRow = (version) => [
    spread(
      tags(
        html("strong", {}, `v${version.version}`),
        pill(version.source, version.source === "guard" ? "bad" : "quiet"),
        version.source !== "file" && version.note,
      ),
      quiet(`${version.author}, ${ago(version.at, state.now)}`),
    ),
    version.changes.slice(0, 2).map(quiet),
    version.changes.length > 2 && quiet(`and ${version.changes.length - 2} more`),
  ];
  return rows(page.history, versionRow, (version) => version.version);
}

const charted = (settings) => (width, { state }) => chart(width, state, settings(state));

export const panels = {
  problems,
  tiles,
  flow,
  costs,
  pools,
  jobs,
  calls,
  runs,
  budgets,
  canaries,
  history,
  "first-token": charted(({ goal }) => ({
    title: "First-token time against its goal",
    series: [
      { field: "p50", name: "median", tone: "faint" },
      { field: "p95", name: "p95", tone: "interactive" },
    ],
    format: seconds,
    least: 0.01,
    goal,
  })),
  queues: charted(() => ({
    title: "Waiting calls",
    series: [
      { field: "batch", name: "batch calls", tone: "batch" },
      { field: "interactive", name: "interactive calls", tone: "interactive" },
    ],
    format: count,
    least: 4,
  })),
  lines: charted(() => ({
    title: "Job lines left",
    series: [{ field: "lines", name: "job lines", tone: "batch", area: true }],
    format: count,
    least: 4,
  })),
};
