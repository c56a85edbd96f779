// The fleet's devices, sorted and filtered here in the page.

import { $, count, duration, html, note, number, reach } from "./common.js";

// Each refresh asks every device, and some pay for their traffic.
const REFRESH_MS = 300_000;

const specialistsOf = ({ specialists, other_specialists }) => [
  ...specialists.map(({ name, version }) => `${name} v${version}`),
  ...(other_specialists ? [`${other_specialists} of other tenants`] : []),
].join(", ");

// `value` is sorted by, and is shown too unless there is a `text`. It is null where it is unknown.
const COLUMNS = [
  { heading: "Name", value: (device) => device.name ?? `…${device.peer_id.slice(-8)}` },
  { heading: "State", value: (device) => device.state },
  { heading: "Seen", value: (device) => device.last_contact_s, text: (s, { online }) => (online ? "now" : `${duration(s)} ago`) },
  { heading: "Faults", kind: "bad", value: (device) => device.faults.join(" ") || null, unknown: "" },
  { heading: "Labels", value: (device) => device.labels.join(", ") || null },
  { heading: "Release", value: (device) => device.release },
  { heading: "Model", value: (device) => device.model },
  { heading: "Specialists", value: (device) => specialistsOf(device) || null },
  { heading: "Manifest", value: (device) => device.manifest, text: (_, { rollout }) => rollout.summary },
  { heading: "Requests", kind: "figures", value: (device) => device.requests, text: number },
  { heading: "Errors", kind: "figures", value: (device) => device.errors, text: number },
  { heading: "Latency", kind: "figures", value: (device) => device.latency_ms, text: (ms) => `${number(Math.round(ms))} ms` },
  { heading: "Confidence", kind: "figures", value: (device) => device.mean_confidence, text: (share) => `${Math.round(100 * share)}%` },
];

const collator = new Intl.Collator("en", { numeric: true }); // till-2 comes before till-10
const folded = (text) => text.normalize("NFC").toLowerCase();

let fleet = { devices: [] };
let askedAt = null;
let order = { column: COLUMNS[0], sign: 1 };

function cellText({ value, text = String, unknown = "–" }, device) {
  return value(device) === null ? unknown : text(value(device), device);
}

// Unknown values come last in either direction.
function compare(first, second) {
  const [a, b] = [first, second].map(order.column.value);
  if (a === null || b === null) return (a === null) - (b === null);
  return order.sign * (typeof a === "number" ? a - b : collator.compare(a, b));
}

function isWanted(device) {
  const state = $("fleet-state").value;
  if (state === "faulty" ? !device.faults.length : state !== "all" && state !== device.state) return false;
  const described = COLUMNS.filter((column) => !column.text).map((column) => cellText(column, device));
  const text = folded([...described, device.rollout?.summary ?? ""].join("\n"));
  const words = $("fleet-filter").value.split(/\s+/);
  // Peer ids are random letters, so a short word would match some of them by chance.
  return words.every((word) => text.includes(folded(word)) || (word.length >= 8 && device.peer_id.includes(word)));
}

function heading(column) {
  const button = html("button", { type: "button" }, column.heading);
  button.addEventListener("click", () => {
    order = { column, sign: order.column === column ? -order.sign : 1 };
    show();
    $("fleet").querySelector("[aria-sort] button").focus();
  });
  const sorted = order.column === column ? { "aria-sort": order.sign > 0 ? "ascending" : "descending" } : {};
  return html("th", { class: column.kind === "figures" ? "figures" : "", ...sorted }, button);
}

function row(device) {
  const cells = COLUMNS.map((column) => html("td", { class: column.kind ?? "" }, cellText(column, device)));
  return html("tr", { "data-state": device.state, title: device.peer_id }, ...cells);
}

function show() {
  const { devices } = fleet;
  const shown = devices.filter(isWanted).sort(compare);
  const online = devices.filter((device) => device.online).length;
  const tally = `${number(shown.length)} of ${count(devices.length, "device")}; ${number(online)} online`;
  if (askedAt) $("fleet-note").textContent = `${tally} at ${askedAt.toLocaleTimeString()}. ${fleet.note ?? ""}`;
  $("fleet").replaceChildren(shown.length
    ? html("table", {}, html("thead", {}, html("tr", {}, ...COLUMNS.map(heading))), html("tbody", {}, ...shown.map(row)))
    : note("No device matches."));
}

async function refresh() {
  $("fleet-refresh").disabled = true;
  try {
    [fleet, askedAt] = [await (await reach("gnus/v1/fleet")).json(), new Date()];
    show();
  } catch (error) {
    $("fleet-note").replaceChildren(html("span", { class: "bad" }, error.message));
  }
  $("fleet-refresh").disabled = false;
}

export function watchFleet() {
  $("fleet-controls").addEventListener("input", show);
  $("fleet-controls").addEventListener("submit", (event) => event.preventDefault());
  $("fleet-refresh").addEventListener("click", refresh);
  setInterval(() => document.hidden || refresh(), REFRESH_MS);
  refresh();
}
