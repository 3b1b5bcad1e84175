// Lanes on the left, pools on the right, and a ribbon for each way that work took.

import { bar, count, html, quiet, sum, svg } from "./draw.js";

const LANES = ["interactive", "batch"];
const NODE_HEIGHT = 92;
const GAP = 26;
const WIDEST_RIBBON = 34;

function device(pool) {
  const reported = [...new Set(pool.endpoints.map((endpoint) => endpoint.device).filter(Boolean))];
  return `on ${reported.join(", ") || `${pool.accelerator} ${pool.chip}`}`;
}

function poolBody(pool) {
  const healthy = pool.endpoints.filter((endpoint) => endpoint.healthy).length;
  const state = pool.draining ? "draining" : `${healthy}/${pool.endpoints.length} up`;
  const well = !pool.draining && healthy === pool.endpoints.length;
  return [
    html("strong", {}, pool.name, " ", html("small", {}, device(pool))),
    html("div", { class: well ? "quiet" : "quiet bad" }, state),
    bar([pool.running / pool.capacity, "good"]),
    quiet(`${pool.running} of ${pool.capacity} slots`),
  ];
}

function laneBody(lane, state) {
  const [interactive, batch, lines] = state.waiting;
  const done = (state.flows ?? []).filter((flow) => flow.lane === lane && flow.kind === "work");
  return [
    html("strong", { class: lane }, lane),
    quiet(`${count(sum(done, "requests"))} served`),
    quiet(`${count(lane === "batch" ? batch : interactive)} waiting`),
    lane === "batch" && quiet(`${count(lines)} lines`),
  ];
}

function links(state) {
  return state.pools.flatMap((pool, row) =>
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

export function flow(width, state) {
  const height = Math.max(2, state.pools.length) * (NODE_HEIGHT + GAP) - GAP;
  const nodeWidth = Math.min(168, width * 0.34);
  const top = (row, rows) => (height - NODE_HEIGHT) * (rows === 1 ? 0.5 : row / (rows - 1));
  const all = links(state);
  const most = Math.max(1, ...all.map((link) => link.tokens));
  // Ribbons that share a node meet it one above the other.
  const port = (link, siblings) =>
    (NODE_HEIGHT * (siblings.indexOf(link) + 1)) / (siblings.length + 1);

  const drawn = all.map((link) => {
    const from = top(LANES.indexOf(link.lane), 2) + port(link, all.filter((l) => l.lane === link.lane));
    const to = top(link.row, state.pools.length) + port(link, all.filter((l) => l.row === link.row));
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
    const style = { [side]: 0, top: `${y}px`, width: `${nodeWidth}px`, height: `${NODE_HEIGHT}px` };
    return html("div", { class: "node", style }, body);
  };
  return html(
    "div",
    { class: "diagram" },
    svg("svg", { height }, drawn.map((link) => link.ribbon), drawn.map((link) => link.label)),
    LANES.map((lane, row) => node("left", top(row, 2), laneBody(lane, state))),
    state.pools.map((pool, row) => node("right", top(row, state.pools.length), poolBody(pool))),
  );
}
