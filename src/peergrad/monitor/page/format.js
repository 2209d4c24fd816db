// Figures as text, and text as elements.

const UNKNOWN = "–";

// Strings among the children become text nodes, so what peers write is never read as markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function count(value) {
  return value == null ? UNKNOWN : Math.round(value).toLocaleString("en");
}

// A published value is undefined if nobody has one, and null if it is NaN or infinite.
export function figure(value) {
  if (value === undefined) return UNKNOWN;
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return value.toExponential(2);
  return size >= 1000 ? count(value) : String(Number(value.toPrecision(4)));
}

export function rate(value) {
  return value == null || value >= 100 ? count(value) : String(Number(value.toPrecision(3)));
}

export function bytes(value) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${Number((value / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toPrecision(2))} s`;
  return `${count(seconds / 60)} min`;
}

export function moment(time, span) {
  const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const more = span > 86400 ? { month: "short", day: "numeric" } : span < 600 && { second: "2-digit" };
  return new Date(time * 1000).toLocaleString("en", { ...clock, ...more });
}
