// Lanes on the left, pools on the right, and a ribbon for each way that work took.

import { count, counted, html, quiet, sum, svg, timeOfDay } from "./draw.js";
import { health, inTrouble, slots, troubleFirst } from "./pools.js";

const LANES = ["interactive", "batch"];
const MOST_NODES = 5;
const WIDEST_RIBBON = 30;

function link(lane, pools, state) {
  const names = new Set(pools.map((pool) => pool.name));
  const flows = (state.flows ?? []).filter((flow) => flow.lane === lane && names.has(flow.pool));
  const roles = pools.flatMap((pool) => pool.roles).filter((role) => role.startsWith(lane));
  return {
    lane,
    exists: roles.length + flows.length > 0,
    // A pool can have two roles in a lane, such as spill and canary.
    via: pools.length === 1 ? roles.map((role) => role.split(" ")[1]).filter(Boolean).join(", ") : "",
    tokens: sum(flows.filter((flow) => flow.kind === "work"), "tokens"),
    preempted: sum(flows.filter((flow) => flow.kind === "preempted"), "requests"),
  };
}

// Returns the pools of each node. Lanes take turns to choose their busiest pool, since a job's
// tokens would otherwise crowd out chat. The last node stands for all other pools.
function nodes(state) {
  if (state.pools.length <= MOST_NODES) return state.pools.map((pool) => [pool]);
  const ranked = LANES.flatMap((lane) =>
    troubleFirst(state.pools)
      .map((pool) => ({ pool, ...link(lane, [pool], state) }))
      .filter(({ exists }) => exists)
      .sort((a, b) => b.tokens - a.tokens)
      .map(({ pool }, rank) => ({ pool, rank, lane })),
  );
  const inTurns = new Set(ranked.toSorted((a, b) => a.rank - b.rank).map(({ pool }) => pool));
  const chosen = [...inTurns].slice(0, MOST_NODES - 1);
  const byLane = [...new Set(ranked.map(({ pool }) => pool))].filter((pool) => chosen.includes(pool));
  return [...byLane.map((pool) => [pool]), state.pools.filter((pool) => !chosen.includes(pool))];
}

function laneBody(lane, { ended, waiting, waiting_here, lines_left }) {
  const isBatch = lane === "batch";
  return [
    html("strong", { class: lane }, lane),
    ended && quiet(`${counted(ended[lane].served, "call")} served`),
    quiet(waiting ? `${count(waiting[lane])} waiting` : `${count(waiting_here[lane])} waiting on this replica; others unknown`),
    isBatch && ended && quiet(`${counted(ended.lines.served, "line")} served`),
    isBatch && quiet(lines_left === null ? "lines left unknown" : `${counted(lines_left, "line")} left`),
  ];
}

// A ribbon's figures are in its pool's node, where no ribbon can cover them.
function label({ lane, via, tokens, preempted }) {
  const words = [`${lane} ${via}`.trim(), tokens && `${count(tokens)} tokens`, preempted && `${count(preempted)} preempted`];
  return html("div", { class: `flow-label ${lane}` }, words.filter(Boolean).join(" · "));
}

function poolBody(pools, links, state) {
  const [pool] = pools;
  const troubled = pools.filter(inTrouble).length;
  const head = pools.length === 1
    ? [html("strong", {}, pool.name), health(pool), slots(pool, state)]
    : [html("strong", {}, `${pools.length} other pools`), troubled > 0 && html("div", { class: "quiet bad" }, `${troubled} in trouble`)];
  return [head, links.map(label)];
}

// Both columns are split into equal cells, so the ribbons are drawn in percent of the height.
function ribbon(one, all, rows) {
  const port = (cell, cells, siblings) => (100 * (cell + (siblings.indexOf(one) + 1) / (siblings.length + 1))) / cells;
  const from = port(LANES.indexOf(one.lane), LANES.length, all.filter(({ lane }) => lane === one.lane));
  const to = port(one.row, rows, all.filter(({ row }) => row === one.row));
  const d = `M0,${from} C50,${from} 50,${to} 100,${to}`;
  const thickness = Math.max(6, (WIDEST_RIBBON * one.tokens) / Math.max(1, ...all.map(({ tokens }) => tokens)));
  return svg(
    "g",
    { class: one.lane },
    one.tokens
      ? [svg("path", { class: "ribbon", d, "stroke-width": thickness }), svg("path", { class: "parcels", d })]
      : svg("path", { class: "route", d }),
  );
}

export function flow(width, { state }) {
  const groups = nodes(state);
  const links = groups.map((pools, row) =>
    LANES.map((lane) => ({ row, ...link(lane, pools, state) })).filter(({ exists }) => exists),
  );
  const all = links.flat();
  const column = (bodies) => html("div", { class: "nodes" }, bodies.map((body) => html("div", { class: "node" }, body)));
  const canvas = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
  return [
    html(
      "div",
      { class: "diagram" },
      column(LANES.map((lane) => laneBody(lane, state))),
      html("div", { class: "ribbons" }, svg("svg", canvas, all.map((one) => ribbon(one, all, groups.length)))),
      column(groups.map((pools, row) => poolBody(pools, links[row], state))),
    ),
    state.lost_at && quiet(`Redis came back empty at ${timeOfDay(state.lost_at)}. Earlier figures lack any replica that has stopped.`),
  ];
}
