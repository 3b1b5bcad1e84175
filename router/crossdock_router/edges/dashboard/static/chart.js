// A line chart over the last minutes.

import { html, seconds, svg, unknown } from "./draw.js";

const HEIGHT = 138;
const LEFT = 48;
const BOTTOM = 18;

function roundUp(value) {
  const step = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].map((factor) => factor * step).find((top) => top >= value);
}

// A point with no value ends a stretch, so no line crosses a gap.
function stretches(points, field) {
  const found = [[]];
  for (const point of points) {
    if (point[field] === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((stretch) => stretch.length);
}

function drawSeries({ field, tone, area }, points, x, y) {
  const drawn = stretches(points, field).flatMap((stretch) => {
    const path = stretch.map((point) => `${x(point.at)},${y(point[field])}`).join(" L");
    const last = stretch.at(-1);
    return [
      area && svg("path", { class: "area", d: `M${path} V${y(0)} H${x(stretch[0].at)} Z` }),
      svg("path", { class: "series", d: `M${path}` }),
      svg("circle", { class: "dot", cx: x(last.at), cy: y(last[field]), r: 2.5 }),
    ];
  });
  return svg("g", { class: tone }, drawn);
}

export function chart(width, state, { title, series, format, least, goal }) {
  const { points } = state;
  if (!points) return unknown(state);
  const values = points.flatMap((point) => series.map(({ field }) => point[field] ?? 0));
  const top = roundUp(Math.max(least, (goal ?? 0) * 1.1, ...values));
  const first = points.find((point) => point.lines !== null)?.at ?? state.now;
  const span = Math.min(state.window, Math.max(30, state.now - first));
  const x = (at) => LEFT + (width - LEFT) * Math.max(0, 1 - (state.now - at) / span);
  const y = (value) => 4 + (HEIGHT - BOTTOM - 4) * (1 - value / top);
  const across = (value, kind) =>
    svg("line", { class: kind, x1: LEFT, x2: width, y1: y(value), y2: y(value) });
  const label = (text, at, height, anchor) =>
    svg("text", { x: at, y: height, "text-anchor": anchor }, text);
  const key = ({ name, tone }) =>
    html("span", { class: "quiet" }, html("i", { class: tone }), name);
  return [
    svg(
      "svg",
      { height: HEIGHT, role: "img", "aria-label": title },
      [0, top / 2, top].map((value) => [
        across(value, "grid"),
        label(format(value), LEFT - 7, y(value) + 4, "end"),
      ]),
      label(`${seconds(span)} ago`, LEFT, HEIGHT - 2, "start"),
      label("now", width, HEIGHT - 2, "end"),
      goal && [across(goal, "goal"), label(`goal ${format(goal)}`, LEFT + 4, y(goal) - 5, "start")],
      series.map((one) => drawSeries(one, points, x, y)),
    ),
    html("div", { class: "legend" }, series.map(key)),
  ];
}
