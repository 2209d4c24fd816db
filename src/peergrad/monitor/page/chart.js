// A chart of lines over time. Pointing at it shows the figures of that moment.

import { count, element, figure, moment } from "./format.js";

const HEIGHT = 190;
const MARGIN = { left: 62, right: 12, top: 10, bottom: 24 };

export class Chart {
  // Each line has a `label`, and a function `of` that takes a point of the history.
  constructor(title, lines, { fromZero = false } = {}) {
    Object.assign(this, { lines, fromZero, points: [], pointer: null });
    this.legend = element("span", "legend");
    this.svg = shape("svg", { height: HEIGHT, role: "img", "aria-label": `${title} over time` });
    this.element = element("section", "chart", element("h2", "", title, this.legend), this.svg);
    this.svg.onpointermove = (event) => this.#point(event.clientX - this.#box.left);
    this.svg.onpointerleave = () => this.#point(null);
  }

  draw(points) {
    this.points = points;
    const values = this.lines.flatMap((line) => points.map(line.of)).filter(Number.isFinite);
    const ticks = ticksFor(values, this.fromZero);
    const right = this.#box.width - MARGIN.right;
    const bottom = HEIGHT - MARGIN.bottom;
    const [first, last] = [points[0]?.time, points.at(-1)?.time];
    const x = scale(first, last, MARGIN.left, right);
    const y = scale(ticks[0], ticks.at(-1), bottom, MARGIN.top);
    const shapes = ticks.flatMap((tick) => [
      shape("line", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
      shape("text", { x: MARGIN.left - 8, y: y(tick) + 4, "text-anchor": "end" }, figure(tick)),
    ]);
    const times = last > first ? { start: first, middle: (first + last) / 2, end: last } : {};
    for (const [anchor, time] of Object.entries(times)) {
      const place = { x: x(time), y: HEIGHT - 6, "text-anchor": anchor };
      shapes.push(shape("text", place, moment(time, last - first)));
    }
    this.lines.forEach((line, index) => {
      shapes.push(shape("path", { class: `colour-${index}`, d: trace(points, line.of, x, y) }));
    });
    const chosen = this.pointer === null ? null : points.find((at) => x(at.time) >= this.pointer);
    if (chosen) {
      const at = x(chosen.time);
      shapes.push(shape("line", { class: "cursor", x1: at, x2: at, y1: MARGIN.top, y2: bottom }));
    }
    this.svg.replaceChildren(...shapes);
    this.#explain(chosen);
  }

  get #box() {
    return this.svg.getBoundingClientRect();
  }

  #point(position) {
    this.pointer = position;
    this.draw(this.points);
  }

  #explain(point) {
    const keys = this.lines.map((line, index) =>
      element("span", `key colour-${index}`, point ? figure(line.of(point)) : line.label),
    );
    this.legend.replaceChildren(point ? `step ${count(point.global_step)}` : "", ...keys);
  }
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function scale(low, high, from, to) {
  return (value) => from + (to - from) * ((value - low) / (high - low) || 0);
}

// Round figures, from at or below the least value to at or above the greatest.
function ticksFor(values, fromZero) {
  if (!values.length) return [0, 1];
  const [low, high] = [fromZero ? 0 : Math.min(...values), Math.max(...values)];
  const rough = Math.max((high - low) / 4, Math.abs(high) / 1000) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const start = Math.floor(low / gap);
  const length = Math.max(Math.ceil(high / gap) - start, 1) + 1;
  return length <= 10 ? Array.from({ length }, (_, at) => (start + at) * gap) : [low, high];
}

// The line breaks where a figure is missing. A lone figure is a dot.
function trace(points, of, x, y) {
  let isDown = false;
  const moves = points.map((point) => {
    const wasDown = isDown;
    isDown = Number.isFinite(of(point));
    const place = `${x(point.time).toFixed(1)} ${y(of(point)).toFixed(1)}`;
    return !isDown ? "" : wasDown ? `L${place}` : `M${place}h0`;
  });
  return moves.join("");
}
