// Text from a model or a peer only ever enters the page as text nodes.
// Addresses are relative, because `gnusnode dashboard` serves the page under a secret path.

export const $ = (id) => document.getElementById(id);
export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  const [unit, size] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, s]) => seconds >= 2 * s) ?? ["s", 1];
  return `${(seconds / size).toFixed(seconds < 10 && seconds % 1 ? 1 : 0)} ${unit}`;
}

export const SHARES = ["Requests", "Answered", "Unsure", "Cut off", "Failed"];
export const percent = (share) => `${Math.round(100 * share)}%`;

// A tally of answers, as the cells under SHARES.
export function shares(tally) {
  if (!tally?.requests) return SHARES.map(() => "–");
  const { requests, answered, unsure, cut_off, failed } = tally;
  const outcomes = [unsure, cut_off, failed].map((part) => (answered ? percent(part / answered) : "–"));
  return [number(requests), percent(answered / requests), ...outcomes];
}

const alike = new Intl.Collator("en", { sensitivity: "base" }); // ø is o, and ł is l
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toUpperCase();

// Whatever the case and the accents.
export function contains(text, word) {
  const [whole, part] = [text, word].map(folded);
  for (let at = 0; at + part.length <= whole.length; at++) {
    if (alike.compare(whole.slice(at, at + part.length), part) === 0) return true;
  }
  return false;
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const note = (text) => html("p", { class: "quiet" }, text);

export function table(headings, rows, otherwise) {
  if (!rows.length) return note(otherwise);
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells)));
}

// Only what has changed is touched, so that the reader keeps a selection and hears nothing twice.
export function update(element, ...children) {
  const wanted = element.cloneNode();
  wanted.append(...children);
  if (!wanted.isEqualNode(element)) element.replaceChildren(...wanted.childNodes);
}

const FROZEN = "The node does not answer.";
const DASHBOARD_GONE = "This page has lost its dashboard. Run gnusnode dashboard, and open its new link.";

// The node's errors are JSON, and so are the dashboard's about the node. Any other is the dashboard's own.
export async function reach(address, options) {
  const response = await fetch(new URL(address, location), options).catch(() => null);
  if (response?.ok) return response;
  if (options?.signal?.aborted) throw new Error(FROZEN);
  const refusal = await response?.json().catch(() => null);
  const direct = location.pathname === "/";
  throw new Error(refusal?.error?.message ?? (direct ? "The node cannot be reached." : DASHBOARD_GONE));
}

export async function read(address, timeoutMs) {
  const response = await reach(address, { signal: AbortSignal.timeout(timeoutMs) });
  return response.json().catch(() => Promise.reject(new Error(FROZEN)));
}

// Runs `work` again and again while the page is in sight, never twice at once. Returns a way to run it now.
export function poll(work, gapMs) {
  let running = null, timer;
  async function once() {
    clearTimeout(timer);
    try {
      if (!document.hidden) await work();
    } finally {
      timer = setTimeout(now, gapMs);
    }
  }
  const now = () => (running ??= once().finally(() => (running = null)));
  document.addEventListener("visibilitychange", now);
  now();
  return now;
}
