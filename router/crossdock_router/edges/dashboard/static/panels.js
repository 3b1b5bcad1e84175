// What each card shows, by its id. A panel takes the card's width and the data, by route.

import { calls, runs } from "./calls.js";
import { chart } from "./chart.js";
import { ago, count, html, pill, prose, quiet, rows, seconds, spread, tags, unknown } from "./draw.js";
import { flow } from "./flow.js";
import { jobs } from "./jobs.js";
import { budgets, canaries, costs } from "./money.js";
import { pools } from "./pools.js";
import { tiles } from "./tiles.js";

function problems(width, { state }) {
  const problemRow = (problem) => [
    spread(
      tags(pill(problem.severity, problem.severity === "critical" ? "bad" : "batch"), html("strong", {}, prose(problem.summary))),
      quiet(`since ${new Date(problem.since * 1000).toLocaleTimeString("en")}, ${ago(problem.since, state.now)}`),
    ),
    html(
      "dl",
      {},
      [["Cause", problem.cause], ["Affects", problem.affects], ["Next", problem.next_step]].map(([name, text]) => [
        html("dt", {}, name),
        html("dd", {}, prose(text)),
      ]),
    ),
  ];
  return state.problems.length > 0 && rows(state.problems, problemRow, ({ kind, subject }) => `${kind} ${subject}`);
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
