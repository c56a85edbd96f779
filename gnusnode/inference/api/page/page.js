import { $, SHARES, count, duration, html, note, number, poll, reach, read, shares, svg, table, update } from "./common.js";
import { watchFleet } from "./fleet.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 6000;
const MAX_TOKENS = 400;
const MB = 1e6;

const speed = (plain, priced) => `${(priced ? plain / priced : 1).toFixed(2)}×`;
const tinted = (drafter, text) => html("span", { "data-drafter": drafter, title: drafter }, text);

function figure(id, value, text) {
  $(id).textContent = value;
  $(`${id}-note`).textContent = text;
}

function showState(text, bad) {
  update($("state"), text);
  $("state").className = bad ? "bad" : "";
}

function showNode({ name, model, engine, exact, faults, trouble, safe_mode, uptime_s }) {
  const about = model
    ? [model.name, `${model.kernels} kernels`, exact ? "exact" : "not exact", `tool format: ${model.tool_format}`]
    : ["no model"];
  $("node").textContent = [name, ...about, `up ${duration(uptime_s)}`].join(" · ");
  const busy = engine?.running ? `${engine.running} running, ${engine.queued} queued` : "Ready";
  const wrong = [...new Set([trouble, ...faults])].filter(Boolean).join(" ");
  showState(wrong || (safe_mode ? "Safe mode" : busy), wrong);
}

function showFigures({ traffic, vtg, peers, events }) {
  const { plain_ms, priced_ms, shadow, clock } = traffic;
  const wouldBe = shadow ? `, shadow ${speed(shadow.plain_ms, shadow.predicted_ms)}` : "";
  figure("speed", clock.answers ? `${clock.speed.toFixed(2)}×` : "–",
    `by the clock; modelled ${speed(plain_ms, priced_ms)}${wouldBe}`);
  figure("saved", duration(clock.saved_ms / 1000),
    `${duration(clock.swarm_saved_ms / 1000)} of it from the swarm; ${count(traffic.answers, "answer")}`);
  figure("shard", number(vtg.edges), `edges; ${(vtg.bytes / MB).toFixed(1)} of ${vtg.budget_bytes / MB} MB on disk`);
  figure("swarm", number(peers.length), `${count(events.sent, "event")} sent, ${number(events.received)} received`);
}

function drafterRows(byDrafter, suffix = "") {
  return Object.entries(byDrafter).map(([name, { drafted, accepted }]) => {
    const share = `${Math.round((100 * accepted) / drafted)}%`;
    const bar = html("div", { class: "bar", "data-drafter": name });
    bar.style.setProperty("--share", share);
    return [name + suffix, bar, share, number(drafted)];
  });
}

function showTables({ traffic, peers, specialists }) {
  const drafters = [...drafterRows(traffic.by_drafter), ...drafterRows(traffic.shadow?.by_drafter ?? {}, " (shadow)")];
  update($("drafters"), table(["Drafter", "", "Accepted", "Drafted"], drafters, "Nothing has been drafted yet."));

  const families = traffic.families.map(({ family, role, answers, plain_ms, priced_ms, shadow }) => [
    `${role} ${family.slice(0, 6)}`, number(answers),
    speed(plain_ms, priced_ms) + (shadow ? ` (shadow ${speed(shadow.plain_ms, shadow.predicted_ms)})` : ""),
  ]);
  update($("families"), table(["Family", "Answers", "Modelled speed-up"], families, "No requests yet."));

  const taught = specialists.map(({ name, version, tenant, bytes, calibrated, answers, exact, near, missed }) => [
    name, version, tenant, `${(bytes / MB).toFixed(1)} MB`, calibrated ? "yes" : "no",
    ...shares(answers), ...[exact, near, missed].map(number),
  ]);
  const headings = ["Specialist", "Version", "Tenant", "Size", "Confidence", ...SHARES, "Exact", "Near", "Missed"];
  update($("specialists"), table(headings, taught, "This node has not been taught."));

  const members = peers.map(({ peer_id, name, profile, latency_ms, standing }) => [
    html("span", { title: peer_id }, name ?? `…${peer_id.slice(-8)}`), profile.model || "–",
    latency_ms === null ? "–" : `${latency_ms.toFixed(0)} ms`, standing.toFixed(2),
  ]);
  update($("peers"), table(["Peer", "Model", "Latency", "Standing"], members, "This node has no peers."));
}

// Each generation is tried on different requests, so it is shown against the starting policy on the same ones.
function policyChart(history, width) {
  const [height, left, edge] = [130, 46, 16];
  const gain = (mark, score) => 100 * (score / mark.start - 1);
  const marks = history.map((mark) => ({
    ...mark,
    tried: gain(mark, mark.candidate),
    kept: gain(mark, mark.promoted ? mark.candidate : mark.active),
  }));
  const gains = marks.flatMap((mark) => [mark.tried, mark.kept]);
  const [low, high] = [Math.floor(Math.min(0, ...gains)), Math.ceil(Math.max(1, ...gains))];
  const x = (index) => left + edge + (index * (width - left - 2 * edge)) / Math.max(1, marks.length - 1);
  const y = (value) => 8 + ((high - value) * (height - 32)) / (high - low);
  const label = (at, text) => svg("text", at, text);
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Gain by generation" },
    ...[...new Set([low, high])].flatMap((value) => [
      svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      label({ x: left - 6, y: y(value) + 4, "text-anchor": "end" }, `${value > 0 ? "+" : ""}${value}%`),
    ]),
    ...[...new Set([0, marks.length - 1])].map((index) =>
      label({ x: x(index), y: height - 6, "text-anchor": "middle" }, marks[index].generation)),
    svg("polyline", { points: marks.map((mark, index) => `${x(index)},${y(mark.kept)}`).join(" ") }),
    ...marks.map((mark, index) =>
      svg("circle", { cx: x(index), cy: y(mark.tried), r: 3, class: mark.promoted ? "promoted" : "" })));
}

function showPolicy({ policy }) {
  if (!policy) return $("policy").replaceChildren(note("A node with no model has no policy."));
  const history = policy.history.filter((mark) => mark.start > 0);
  const inUse = `In use: ${policy.hash.slice(0, 8)}. The swarm is at generation ${policy.generation}.`;
  $("policy").replaceChildren(...(history.length
    ? [policyChart(history, $("policy").clientWidth), note(`Dots are candidates and the line is the active policy, against the starting one. ${inUse}`)]
    : [note(`No candidate has been tried yet. ${inUse}`)]));
}

let shownAt = null;
let failing = false;

async function refresh() {
  const status = await read("gnus/v1/status", TIMEOUT_MS).catch((error) => error);
  if (failing && !(status instanceof Error)) refreshFleet();
  failing = status instanceof Error;
  document.body.classList.toggle("stale", failing);
  if (failing) return showState(status.message + (shownAt ? ` The figures are from ${shownAt}.` : ""), true);
  shownAt = new Date().toLocaleString();
  for (const show of [showNode, showFigures, showTables, showPolicy]) show(status);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The node stopped before it finished the answer.");
}

function showLegend({ gnus, timings, choices }) {
  const cut = choices[0].finish_reason === "length" ? ", cut off" : "";
  const pace = `${timings.predicted_per_second.toFixed(0)} tokens/s`;
  $("legend").replaceChildren(
    html("span", {}, `${timings.predicted_n} tokens in ${gnus.passes} passes, ${pace}${cut}`),
    ...Object.entries(gnus.by_drafter).map(([name, tally]) => tinted(name, `${name} ${tally.accepted}/${tally.drafted}`)));
}

async function ask(signal) {
  const body = JSON.stringify({
    messages: [{ role: "user", content: $("prompt").value }],
    response_format: { type: $("json").checked ? "json_object" : "text" },
    temperature: 0,
    max_tokens: MAX_TOKENS,
    stream: true,
    gnus: { explain: true },
  });
  const headers = { "Content-Type": "application/json" };
  for await (const chunk of chunks(await reach("v1/chat/completions", { method: "POST", headers, body, signal }))) {
    $("answer").hidden = false;
    $("answer").append(...chunk.choices[0].tokens.map(({ drafter, text }) => (drafter ? tinted(drafter, text) : text)));
    if (chunk.gnus) showLegend(chunk);
  }
}

let asking = null;

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (asking) return asking.abort();
  asking = new AbortController();
  $("send").textContent = "Stop";
  $("answer").replaceChildren();
  $("legend").replaceChildren();
  try {
    await ask(asking.signal);
  } catch (error) {
    if (!asking.signal.aborted) $("legend").replaceChildren(html("span", { class: "bad" }, error.message));
  }
  asking = null;
  $("send").textContent = "Ask";
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
});

const refreshFleet = watchFleet();
poll(refresh, REFRESH_MS);
