// Draws the stages of a pipeline in a row, and says which of them limits the run.

import { count, element, rate } from "./format.js";

// A slowest stage that is idle for more than this is itself waiting for something else.
const BUSY = 0.5;

function describeLimit({ stages, bottleneck }) {
  if (bottleneck === null || stages.some((stage) => stage.is_vacant)) return "";
  const { utilization } = stages[bottleneck];
  const share = `${count(100 * utilization)}% of the time`;
  if (utilization >= BUSY) return `Stage ${bottleneck} limits the run: it computes ${share}.`;
  return `Stage ${bottleneck} is the slowest, but computes only ${share}: the links or a small step limit the run.`;
}

function drawStage(stage, run) {
  const names = new Map(run.peers.map((peer) => [peer.id, peer.name]));
  const peer = (id, activity) =>
    element("div", `activity ${activity}`, element("bdi", "", names.get(id) ?? id.slice(-6)));
  const kind = stage.is_vacant ? "vacant" : stage.index === run.bottleneck ? "slowest" : "";
  const figures = `${count(stage.queued)} queued, up to ${rate(stage.batches_per_second)} batches a second`;
  return element(
    "li",
    kind,
    element("strong", "", `Stage ${stage.index}`),
    element("div", "faint", stage.is_vacant ? "No replica" : figures),
    Object.assign(element("progress"), { value: stage.utilization ?? 0, title: "The time spent computing" }),
    ...stage.replicas.map((id) => peer(id, stage.is_vacant || stage.is_paused ? "behind" : "training")),
    ...stage.loading.map((id) => peer(id, "joining")),
  );
}

export function showStages(run) {
  document.getElementById("pipeline").hidden = !run.stages.length;
  document.getElementById("limit").textContent = describeLimit(run);
  document.getElementById("stages").replaceChildren(...run.stages.map((stage) => drawStage(stage, run)));
}
