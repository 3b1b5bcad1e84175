// Lanes on the left, pools on the right, and a ribbon for each way that work took.

import { count, counted, html, quiet, sum, svg } from "./draw.js";
import { health, slots, troubleFirst } from "./pools.js";

const LANES = ["interactive", "batch"];
const MOST_POOLS = 4;
const GAP = 26;
const WIDEST_RIBBON = 34;

const poolBody = (pool) => [html("strong", {}, pool.name), health(pool), slots(pool)];

function busiest(state) {
  if (state.pools.length <= MOST_POOLS) return state.pools;
  const tokens = (pool) => sum((state.flows ?? []).filter((flow) => flow.pool === pool.name), "tokens");
  const chosen = troubleFirst(state.pools).sort((a, b) => tokens(b) - tokens(a)).slice(0, MOST_POOLS);
  return state.pools.filter((pool) => chosen.includes(pool));
}

function laneBody(lane, state) {
  const [interactive, batch, lines] = state.waiting;
  const done = (state.flows ?? []).filter((flow) => flow.lane === lane && flow.kind === "work");
  return [
    html("strong", { class: lane }, lane),
    state.flows && quiet(`${count(sum(done, "requests"))} served`),
    quiet(`${count(lane === "batch" ? batch : interactive)} waiting`),
    lane === "batch" && quiet(lines === null ? "lines unknown" : counted(lines, "line")),
  ];
}

function links(state, pools) {
  return pools.flatMap((pool, row) =>
    LANES.flatMap((lane) => {
      const roles = pool.roles.filter((name) => name.startsWith(lane));
      const flows = (state.flows ?? []).filter((f) => f.lane === lane && f.pool === pool.name);
      if (!roles.length && !flows.length) return [];
      return {
        lane,
        row,
        // A pool can have two roles in a lane, such as spill and canary.
        via: roles.map((name) => name.split(" ")[1]).filter(Boolean).join(", "),
        tokens: sum(flows.filter((flow) => flow.kind === "work"), "tokens"),
        preempted: sum(flows.filter((flow) => flow.kind === "preempted"), "requests"),
      };
    }),
  );
}

export function flow(width, { state }) {
  const pools = busiest(state);
  const nodeWidth = Math.min(190, width * 0.38);
  const nameLines = Math.max(...pools.map((pool) => Math.ceil((pool.name.length * 10) / (nodeWidth - 24))));
  const nodeHeight = 72 + 20 * nameLines;
  const height = Math.max(2, pools.length) * (nodeHeight + GAP) - GAP;
  const top = (row, rows) => (height - nodeHeight) * (rows === 1 ? 0.5 : row / (rows - 1));
  const all = links(state, pools);
  const most = Math.max(1, ...all.map((link) => link.tokens));
  // Ribbons that share a node meet it one above the other.
  const port = (link, siblings) =>
    (nodeHeight * (siblings.indexOf(link) + 1)) / (siblings.length + 1);

  const drawn = all.map((link) => {
    const from = top(LANES.indexOf(link.lane), 2) + port(link, all.filter((l) => l.lane === link.lane));
    const to = top(link.row, pools.length) + port(link, all.filter((l) => l.row === link.row));
    const d = `M${nodeWidth},${from} C${width / 2},${from} ${width / 2},${to} ${width - nodeWidth},${to}`;
    const words = [link.via, link.tokens && `${count(link.tokens)} tokens`];
    if (link.preempted) words.push(`${count(link.preempted)} preempted`);
    // Ribbons cross in the middle, so each is labelled where it meets its pool.
    const place = { x: width - nodeWidth - 10, y: to + 4, "text-anchor": "end" };
    const thickness = Math.max(6, (WIDEST_RIBBON * link.tokens) / most);
    return {
      ribbon: svg(
        "g",
        { class: link.lane },
        link.tokens
          ? [svg("path", { class: "ribbon", d, "stroke-width": thickness }), svg("path", { class: "parcels", d })]
          : svg("path", { class: "route", d }),
      ),
      label: width > 520 && svg("text", { class: "flow-label", ...place }, words.filter(Boolean).join(" · ")),
    };
  });

  const node = (side, y, body) => {
    const style = { [side]: 0, top: `${y}px`, width: `${nodeWidth}px`, height: `${nodeHeight}px` };
    return html("div", { class: "node", style }, body);
  };
  const diagram = html(
    "div",
    { class: "diagram" },
    svg("svg", { height, "aria-hidden": true }, drawn.map((link) => link.ribbon), drawn.map((link) => link.label)),
    LANES.map((lane, row) => node("left", top(row, 2), laneBody(lane, state))),
    pools.map((pool, row) => node("right", top(row, pools.length), poolBody(pool))),
  );
  const rest = state.pools.length - pools.length;
  return [diagram, rest > 0 && quiet(`These are the busiest pools; ${rest} more are listed below.`)];
}
