// The fleet's devices, sorted and filtered here in the page.

import { $, SHARES, contains, count, duration, html, number, percent, poll, read, shares, table, update } from "./common.js";

const REFRESH_MS = 4000; // The node spares the devices that have a traffic cap.
const TIMEOUT_MS = 45_000;
const NOW_S = 12;

let fleet = { devices: [], stages: [] };
let listedAt = null;
let problem = "";

// For a device that is online, the age of its figures. The wall clock is used since it goes on in sleep.
function seenS({ online, age_s, last_contact_s }) {
  const seconds = (online ? age_s : null) ?? last_contact_s;
  return seconds === null ? null : seconds + Math.max(0, Math.floor((Date.now() - listedAt) / 1000));
}

// With no word from the node, nothing is known of who is online.
const cutOff = () => problem || document.body.classList.contains("stale");
const stateOf = ({ state }) => (state === "online" && cutOff() ? "unknown" : state);

const shareOf = (outcome) => ({ answers }) => (answers?.answered ? answers[outcome] / answers.answered : null);
const nameOf = (device) => device.name ?? `…${device.peer_id.slice(-8)}`;

const specialistsOf = ({ specialists, other_specialists }) => [
  ...specialists.map(({ name, version }) => `${name} v${version}`),
  ...(other_specialists ? [`${other_specialists} not readable here`] : []),
].join(", ");

// `value` is sorted by, and is shown too unless there is a `text`. It is null where it is unknown.
const COLUMNS = [
  { heading: "Name", value: nameOf },
  { heading: "State", value: stateOf },
  { heading: "Seen", value: seenS, text: (s, device) => (stateOf(device) === "online" && s < NOW_S ? "now" : `${duration(s)} ago`) },
  { heading: "Faults", kind: "bad", value: (device) => device.faults.join(" ") || null, unknown: "" },
  { heading: "Labels", value: (device) => device.labels.join(", ") || null },
  { heading: "Release", value: (device) => device.release },
  { heading: "Model", value: (device) => device.model },
  { heading: "Specialists", value: (device) => specialistsOf(device) || null },
  { heading: "Manifest", value: (device) => device.manifest, text: (_, { rollout }) => rollout.summary },
  { heading: "Staged", value: (device) => device.staged.join(", ") || null },
  { heading: "Overrides", value: (device) => device.rollout?.overridden?.join(", ") || null },
  { heading: "Requests", kind: "figures", value: (device) => device.requests, text: number },
  { heading: "Errors", kind: "figures", value: (device) => device.errors, text: number },
  { heading: "Latency", kind: "figures", value: (device) => device.latency_ms, text: (ms) => `${number(Math.round(ms))} ms` },
  { heading: "Confidence", kind: "figures", value: (device) => device.mean_confidence, text: percent },
  { heading: "Unsure", kind: "figures", value: shareOf("unsure"), text: percent },
  { heading: "Cut off", kind: "figures", value: shareOf("cut_off"), text: percent },
  { heading: "Failed", kind: "figures", value: shareOf("failed"), text: percent },
];

const collator = new Intl.Collator("en", { numeric: true }); // till-2 comes before till-10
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
  if (state === "faulty" ? !device.faults.length : state !== "all" && state !== stateOf(device)) return false;
  const described = COLUMNS.filter((column) => !column.text).map((column) => cellText(column, device));
  const text = [...described, device.rollout?.summary ?? ""].join("\n");
  const words = $("fleet-filter").value.split(/\s+/);
  // Peer ids are random letters, so a short word would match some of them by chance.
  return words.every((word) => contains(text, word) || (word.length >= 8 && device.peer_id.includes(word)));
}

// Headings are made once, so that one keeps the focus while the rows change.
function heading(column) {
  const button = html("button", { type: "button" }, column.heading);
  button.addEventListener("click", () => {
    order = { column, sign: order.column === column ? -order.sign : 1 };
    show();
  });
  column.cell = html("th", { class: column.kind === "figures" ? "figures" : "" }, button);
  return column.cell;
}

function row(device) {
  const cells = COLUMNS.map((column) => html("td", { class: column.kind ?? "" }, cellText(column, device)));
  return html("tr", { "data-state": stateOf(device), title: device.peer_id }, ...cells);
}

const stageRows = ({ change, devices, answers, rest_devices, rest, worse }) => [
  [html("span", { class: worse ? "bad" : "" }, change), number(devices), ...shares(answers)],
  [html("span", { class: "quiet" }, "the rest"), number(rest_devices), ...shares(rest)],
];

const specialistRows = (device) => device.specialists.filter((each) => device.online && each.answers?.requests).map((each) => [
  nameOf(device), `${each.name} v${each.version}`, ...shares(each.answers), ...[each.exact, each.near, each.missed].map(number),
]);

function show() {
  const { devices, stages } = fleet;
  const shown = devices.filter(isWanted).sort(compare);
  const online = devices.filter((device) => stateOf(device) === "online").length;
  const tally = `${number(shown.length)} of ${count(devices.length, "device")}${cutOff() ? "" : `; ${number(online)} online`}.`;
  const summary = [listedAt && tally, listedAt && !shown.length && "No device matches.", fleet.note].filter(Boolean).join(" ");
  update($("fleet-note"), problem ? html("span", { class: "bad" }, problem) : summary);
  for (const column of COLUMNS) {
    column.cell.ariaSort = column !== order.column ? null : order.sign > 0 ? "ascending" : "descending";
  }
  update($("fleet-rows"), ...shown.map(row));
  update($("stages"), table(["Change", "Devices", ...SHARES], stages.flatMap(stageRows), "No change is staged."));
  const headings = ["Device", "Specialist", ...SHARES, "Exact", "Near", "Missed"];
  update($("fleet-specialists"), table(headings, shown.flatMap(specialistRows), "None has had a request."));
}

async function refresh() {
  try {
    [fleet, listedAt, problem] = [await read("gnus/v1/fleet", TIMEOUT_MS), Date.now(), ""];
  } catch (error) {
    problem = error.message;
  }
  show();
}

// Returns a way to refresh at once.
export function watchFleet() {
  $("fleet-headings").append(...COLUMNS.map(heading));
  const refreshNow = poll(refresh, REFRESH_MS);
  poll(show, 2000); // Ages grow, whether or not the node answers.
  $("fleet-controls").addEventListener("input", show);
  $("fleet-controls").addEventListener("submit", (event) => event.preventDefault());
  $("fleet-refresh").addEventListener("click", async ({ currentTarget: button }) => {
    button.ariaDisabled = "true"; // `disabled` would take the focus away
    await refreshNow();
    button.ariaDisabled = null;
  });
  return refreshNow;
}
