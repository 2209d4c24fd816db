// Asks the monitor how the run is going, once a second, and shows it.

import { Chart } from "./chart.js";
import { bytes, count, duration, element, figure, moment, rate } from "./format.js";
import { showStages } from "./stages.js";

const REFRESH_MS = 1000;
const PATIENCE_MS = 10000;
const ROUNDS_SHOWN = 10;
const PEER_ID = /12D3KooW\w{44}/g;

const byId = (id) => document.getElementById(id);
let answeredAt = Date.now() / 1000;
const valueCharts = new Map();
const throughput = new Chart(
  "Samples a second",
  [
    { label: "counted by rounds", of: (point) => point.throughput.counted_samples_per_second },
    { label: "while computing", of: (point) => point.throughput.samples_per_second },
  ],
  { fromZero: true },
);

function addValueChart(name) {
  const of = (point) => (Object.hasOwn(point.values, name) ? point.values[name] : undefined);
  const chart = new Chart(name === "loss" ? "Loss" : name, [{ label: "mean of the peers", of }]);
  valueCharts.set(name, chart);
  byId("charts").append(chart.element);
}

function showCharts(history) {
  const began = history.findIndex((point) => point.throughput.samples_per_second > 0);
  const points = history.slice(Math.max(began, 0));
  for (const name of new Set(points.flatMap((point) => Object.keys(point.values)))) {
    if (!valueCharts.has(name)) addValueChart(name);
  }
  for (const chart of [throughput, ...valueCharts.values()]) chart.draw(points);
}

function showState(state, text, since) {
  const age = Date.now() / 1000 - since;
  byId("state").className = state;
  byId("state-text").textContent = text;
  byId("since").textContent = `Since ${moment(since, age > 43200 ? Infinity : 0)}`;
}

function showSilence() {
  const text = "The monitor does not answer, so the run's state is unknown. The figures below are old.";
  showState("silent", text, answeredAt);
  document.title = "The monitor does not answer";
}

function showFigures(run) {
  const present = run.peers.filter((peer) => peer.activity !== "gone").length;
  const isDue = run.state === "training" && run.seconds_to_next_step !== null;
  const wait = isDue ? `, ${duration(run.seconds_to_next_step)} to go` : "";
  const texts = {
    run: run.run_id,
    step: count(run.global_step),
    loss: figure(run.values.loss),
    rate: rate(run.counted_samples_per_second),
    total: count(run.total_samples),
    "peer-count": count(present),
    "saved-step": count(run.checkpoints?.step),
    eta: `${count(run.samples)} of ${count(run.target_samples)} samples${wait}`,
  };
  for (const [id, text] of Object.entries(texts)) byId(id).textContent = text;
  byId("saved").hidden = !run.checkpoints;
  byId("progress").value = run.target_samples && run.samples / run.target_samples;
  document.title = `${run.run_id}: ${run.state.replaceAll("_", " ")}, step ${count(run.global_step)}`;
  byId("notice").textContent = `No checkpoint was saved: ${run.checkpoints?.error}`;
  byId("notice").hidden = !run.checkpoints?.error;
}

const cell = (...children) => element("td", "", ...children);
const number = (text) => element("td", "number", text);

// Two peers may take one name, so the end of the id stands beside it.
function nameCell({ id, name }) {
  const made = element("td", "name", element("bdi", "", name ?? ""), element("code", "", id.slice(-6)));
  made.title = id;
  return made;
}

function bar(fraction, colour, title) {
  const made = element("span", `bar colour-${colour}`);
  made.style.width = `${100 * (fraction || 0)}%`;
  made.title = title;
  return made;
}

function linkOf(peer) {
  if (peer.activity === "gone") return "";
  if (!peer.relayed) return "direct";
  const others = peer.relayed_links === 1 ? "1 peer" : `${peer.relayed_links} peers`;
  return `relayed to ${peer.relayed_links ? others : "the monitor"}`;
}

function fill(id, rows, whenEmpty) {
  const empty = Object.assign(element("td", "faint", whenEmpty), { colSpan: 8 });
  byId(id).replaceChildren(...(rows.length ? rows : [element("tr", "", empty)]));
}

function showPeers(peers, stalledOn) {
  const total = peers.reduce((sum, peer) => sum + peer.contributed_samples, 0);
  const rows = peers.map((peer) => {
    const share = peer.contributed_samples / total || 0;
    const activity = stalledOn.includes(peer.id) ? "stalled" : peer.activity;
    return element(
      "tr",
      peer.activity === "gone" ? "faint" : "",
      nameCell(peer),
      cell(element("span", `activity ${activity}`, activity)),
      cell(linkOf(peer)),
      number(count(peer.step)),
      number(figure(peer.values.loss)),
      number(rate(peer.samples_per_second)),
      number(count(peer.contributed_samples)),
      element("td", "share", bar(share * 0.7, 0, ""), ` ${count(100 * share)}%`),
    );
  });
  fill("peers", rows, "None yet");
}

function showExclusions(exclusions, peers) {
  const names = new Map(peers.map((peer) => [peer.id, peer.name]));
  const shorten = (reason) => reason.replace(PEER_ID, (id) => names.get(id) ?? id.slice(-6));
  const rows = exclusions.map((each) => {
    const cells = [element("td", "reason", shorten(each.reason)), number(count(each.rounds))];
    return element("tr", "", nameCell(each), ...cells, number(count(each.last_step)));
  });
  fill("exclusions", rows, "Nobody");
}

function showRounds(rounds) {
  const secondsOf = (round) => Object.values(round.seconds).reduce((sum, each) => sum + each, 0);
  const longest = Math.max(...rounds.map(secondsOf));
  const rows = rounds.map((round) => {
    const bars = Object.entries(round.seconds).map(([phase, seconds], index) =>
      bar(seconds / longest, index, `${phase}: ${duration(seconds)}`),
    );
    const figures = [
      ...[round.step, round.contributors, round.samples].map(count),
      bytes(round.bytes_sent),
      ...[round.attempts, Object.keys(round.excluded).length].map(count),
      duration(secondsOf(round)),
    ];
    return element("tr", "", ...figures.map(number), cell(...bars));
  });
  fill("rounds", rows, "None yet");
  const phases = Object.keys(rounds[0]?.seconds ?? {});
  byId("phases").replaceChildren(...phases.map((phase, at) => element("span", `key colour-${at}`, phase)));
}

async function ask(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  return response.json();
}

async function refresh() {
  const answers = await Promise.all([ask("status.json"), ask("history.json")]).catch(() => null);
  setTimeout(refresh, REFRESH_MS);
  if (!answers) return showSilence();
  const [run, points] = answers;
  answeredAt = Date.now() / 1000;
  showState(run.state, run.state_text, run.state_since);
  showFigures(run);
  showStages(run);
  showCharts(points);
  showPeers(run.peers, run.stalled_on);
  showExclusions(run.exclusions, run.peers);
  showRounds(run.rounds.slice(0, ROUNDS_SHOWN));
}

addValueChart("loss");
byId("charts").append(throughput.element);
refresh();
