// @ts-check
"use strict";

/** @typedef {[id: string, configuration: string, state: string, lastPassed: string | null, reasons: string]} Pair */
/** @typedef {[name: string, path: string, line: number, tests: number, group: number]} Method */
/** @typedef {{name: string, path: string, total: number, covered: number, isFile: boolean}} Area */
/** @typedef {string | number | Node} Cell */

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const data = JSON.parse(byId("data").textContent ?? "");
/** @type {Method[]} */
const methods = data.functions;

/** Children that are strings become text, never markup.
 * @param {string} tag @param {object} [properties] @param {...Cell} children @returns {any} */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.map(child => (child instanceof Node ? child : String(child))));
  return made;
}

const link = (/** @type {string} */ text, /** @type {() => void} */ onclick) => element("button", { className: "link", onclick }, text);
const marked = (/** @type {string} */ word) => element("span", { className: word, style: "white-space: nowrap" }, word);
const number = (/** @type {number} */ value) => value.toLocaleString("en");
const percent = (/** @type {number} */ part, /** @type {number} */ whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const duration = (/** @type {number} */ seconds) => (seconds < 120 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`);

/** A table with a filter that only ever draws one page, so its size does not matter.
 * @template Row
 * @param {string} id @param {string} what @param {string[]} headings
 * @param {(row: Row) => Cell[]} cells @param {(row: Row) => string} text
 * @param {{size?: number, tools?: (matching: () => Row[]) => Node[]}} [options] */
function table(id, what, headings, cells, text, { size = 10, tools } = {}) {
  /** @type {Row[]} */ let rows = [];
  /** @type {Row[]} */ let matching = [];
  let page = 0;
  const body = element("tbody");
  const position = element("span", { className: "faint", role: "status" });
  const caption = element("p", { className: "caption" });
  const turn = (/** @type {number} */ by) => () => { page += by; draw(); };
  const [previous, next] = [element("button", { onclick: turn(-1) }, "Previous"), element("button", { onclick: turn(1) }, "Next")];
  const filter = element("input", { type: "search", placeholder: `Filter ${what}`, ariaLabel: `Filter ${what}`, oninput: refilter });
  const bar = element("div", { className: "tools" }, filter, ...(tools?.(() => matching) ?? []), position, previous, next);
  const head = element("thead", {}, element("tr", {}, ...headings.map(heading => element("th", { scope: "col" }, heading))));
  byId(id).append(bar, caption, element("table", {}, head, body));

  function draw() {
    const shown = matching.slice(page * size, (page + 1) * size);
    const cell = (/** @type {Cell} */ it) => element("td", { className: typeof it !== "object" && String(it).length < 14 ? "short" : "" }, it);
    body.replaceChildren(...shown.map(row => element("tr", {}, ...cells(row).map(cell))));
    position.textContent = shown.length ? `${number(page * size + 1)}–${number(page * size + shown.length)} of ${number(matching.length)}` : `No ${what}`;
    previous.disabled = page === 0;
    next.disabled = (page + 1) * size >= matching.length;
    previous.hidden = next.hidden = matching.length <= size;
  }
  function refilter() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    matching = words.length ? rows.filter(row => words.every((/** @type {string} */ word) => text(row).toLowerCase().includes(word))) : rows;
    page = 0;
    draw();
  }
  /** @param {Row[]} all @param {...Cell} heading */
  function show(all, ...heading) {
    [rows, filter.value] = [all, ""];
    caption.replaceChildren(...heading);
    refilter();
  }
  return { show, draw };
}

// The comparison, the plan, and the reset command.

/** @type {Map<string, Pair>} */
const ticked = new Map();
const quote = (/** @type {string} */ word) => `'${word.replaceAll("'", "'\\''")}'`;
const keyOf = (/** @type {Pair} */ pair) => `${pair[1]}\n${pair[0]}`;

function showCommand() {
  /** @type {Map<string, string[]>} */
  const ids = new Map();
  for (const [id, configuration] of ticked.values()) {
    if (!ids.has(configuration)) ids.set(configuration, []);
    ids.get(configuration)?.push(quote(id));
  }
  // A command line has a limit, so many tests take several.
  const commands = [...ids].flatMap(([configuration, all]) => Array.from({ length: Math.ceil(all.length / 500) },
    (_, part) => `testimpact reset --config=${quote(configuration)} -- ${all.slice(part * 500, (part + 1) * 500).join(" ")}`));
  const field = /** @type {HTMLTextAreaElement} */ (byId("command"));
  // Laying out megabytes of text would freeze the page; copying still gives them all.
  field.value = commands.slice(0, 4).join("\n") + (commands.length > 4 ? `\n# and ${commands.length - 4} more lines, which copying includes` : "");
  field.oncopy = event => { event.clipboardData?.setData("text/plain", commands.join("\n")); event.preventDefault(); };
  byId("reset").hidden = ticked.size === 0;
}

/** @param {string} id @param {string[]} more @param {Pair[]} pairs */
function pairTable(id, more, pairs) {
  const tick = (/** @type {Pair[]} */ some, /** @type {boolean} */ on) => {
    for (const pair of some) on ? ticked.set(keyOf(pair), pair) : ticked.delete(keyOf(pair));
    showCommand();
  };
  const box = (/** @type {Pair} */ pair) => element("input", {
    type: "checkbox", checked: ticked.has(keyOf(pair)), ariaLabel: `Reset ${pair[0]}`,
    onchange: (/** @type {any} */ event) => { tick([pair], event.target.checked); pairTables.filter(it => it !== made).forEach(it => it.draw()); },
  });
  const tools = (/** @type {() => Pair[]} */ matching) => [true, false].map(on =>
    element("button", { onclick: () => { tick(matching(), on); pairTables.forEach(it => it.draw()); } }, on ? "Tick all" : "Untick all"));
  const cells = (/** @type {Pair} */ pair) => [box(pair), pair[0], pair[1], marked(pair[2]), pair[3] ?? "never", ...more.map(() => pair[4])];
  const made = table(id, "tests", ["Reset", "Test", "Configuration", "State", "Last passed", ...more], cells, pair => pair.join(" "), { tools });
  made.show(pairs);
  return made;
}

const comparison = data.comparison;
/** @type {{draw: () => void}[]} */
const pairTables = [pairTable("recommended", ["Why"], comparison.tests ?? []), pairTable("pairs", [], data.plan)];
if (!comparison.missing) byId("compared").textContent = `From ${comparison.previous} to ${comparison.inUse}`;
table("changes", "changes", ["Change", "Method or file", ""],
  (/** @type {[string, string, boolean]} */ it) => [marked(it[0]), it[1], it[2] ? element("span", { className: "failed" }, "no test") : ""], it => it[1], { size: 6 })
  .show(comparison.changes ?? [], comparison.missing ?? comparison.note ?? (comparison.otherChanges ? `Besides these, ${number(comparison.otherChanges)} methods outside the project's sources.` : ""));
table("items", "work items", ["Item", "Newest commit", "Commits"],
  (/** @type {{id: string, title: string, link?: string, commits: string[]}} */ it) =>
    [/^https?:\/\//.test(it.link ?? "") ? element("a", { href: it.link, rel: "noreferrer" }, it.id) : it.id, it.title, it.commits.length],
  it => `${it.id} ${it.title}`, { size: 4 })
  .show(comparison.items ?? []);

// From method to tests, and back. A group is the tests of some methods, as pairs of a first and a last position.

/** @type {number[][]} */
const groups = data.groups;
const allTests = data.tests.map((/** @type {string} */ _, /** @type {number} */ index) => index);
const testTable = table("tests", "tests", ["Test"],
  (/** @type {number} */ test) => [link(data.tests[test], () => showMethodsOf(test))], test => data.tests[test]);
const methodTable = table("methods", "methods", ["Method", "Where", "Tests"],
  (/** @type {Method} */ it) => [link(it[0], () => showTestsOf(it)), `${it[1]}:${it[2]}`, it[3] || element("span", { className: "failed" }, 0)], it => `${it[0]} ${it[1]}`);

/** @param {Method[]} some @param {string} heading */
const showMethods = (some, heading) => methodTable.show(some, `${heading} `, link("Show all", () => methodTable.show(methods)));

/** @param {Method} method */
function showTestsOf(method) {
  const [group, tests] = [groups[method[4]], /** @type {number[]} */ ([])];
  for (let at = 0; at < group.length; at += 2) for (let test = group[at]; test <= group[at + 1]; test++) tests.push(test);
  testTable.show(tests, `Tests that reach ${method[0]}. `, link("Show all", () => testTable.show(allTests)));
}

/** @param {number} test */
function showMethodsOf(test) {
  const reached = groups.map(group => group.some((first, at) => at % 2 === 0 && first <= test && test <= group[at + 1]));
  showMethods(methods.filter(method => reached[method[4]]), `Methods that ${data.tests[test]} reaches.`);
}
testTable.show(allTests);
methodTable.show(methods);

// The treemap shows one folder at a time.

/** Halves the areas by size, and the rectangle along its longer side. Sides are percentages of a map twice as wide as high.
 * @param {Area[]} areas @param {number} x @param {number} y @param {number} width @param {number} height @returns {Node[]} */
function tiles(areas, x, y, width, height) {
  if (areas.length > 1) {
    const total = areas.reduce((sum, area) => sum + area.total, 0);
    let [count, sum] = [1, areas[0].total];
    while (count < areas.length - 1 && sum + areas[count].total / 2 < total / 2) sum += areas[count++].total;
    const [share, first, rest] = [sum / total, areas.slice(0, count), areas.slice(count)];
    return width * 2 > height * 1.4
      ? [...tiles(first, x, y, width * share, height), ...tiles(rest, x + width * share, y, width * (1 - share), height)]
      : [...tiles(first, x, y, width, height * share), ...tiles(rest, x, y + height * share, width, height * (1 - share))];
  }
  return areas.map(({ name, path, total, covered, isFile }) => {
    const title = `${path}: ${covered} of ${total} functions covered`;
    const open = () => {
      if (!isFile) return showFolder(path, true);
      showMethods(methods.filter(method => method[1] === path), `Methods of ${path}.`);
      byId("methods").querySelector("input")?.focus();
    };
    const style = `left: ${x}%; top: ${y}%; width: ${width}%; height: ${height}%; background: color-mix(in oklab, var(--all) ${(100 * covered) / total}%, var(--none))`;
    return element("button", { title, ariaLabel: title, onclick: open, style }, `${name}\n${percent(covered, total)}`);
  });
}

/** @param {string} folder empty, or ending in a slash @param {boolean} [focus] */
function showFolder(folder, focus) {
  /** @type {Map<string, Area>} */
  const areas = new Map();
  for (const [, path, , tests] of methods.filter(method => method[1].startsWith(folder))) {
    const name = /^[^/]*\/?/.exec(path.slice(folder.length))?.[0] ?? "";
    const area = areas.get(name) ?? { name, path: folder + name, total: 0, covered: 0, isFile: !name.endsWith("/") };
    areas.set(name, { ...area, total: area.total + 1, covered: area.covered + Math.sign(tests) });
  }
  const sorted = [...areas.values()].sort((a, b) => b.total - a.total);
  // A folder that is nearly everything says little, so it opens at once.
  if (!focus && sorted.length && !sorted[0].isFile && sorted[0].total > 0.95 * methods.length) return showFolder(sorted[0].path);
  const parts = folder.split("/").slice(0, -1);
  const crumb = (/** @type {string} */ name, /** @type {number} */ depth) => [link(name, () => showFolder(parts.slice(0, depth).map(it => `${it}/`).join(""), true)), " / "];
  byId("crumbs").replaceChildren(...[data.project, ...parts].flatMap(crumb));
  byId("treemap").replaceChildren(...tiles(sorted, 0, 0, 100, 100));
  if (focus) byId("treemap").querySelector("button")?.focus();
}
showFolder("");

// Time saved, and the figures at the top.

/** @type {[milliseconds: number, configuration: string, build: string, skipped: number, seconds: number][]} */
const runs = data.runs;
const mostSaved = Math.max(1e-9, ...runs.map(run => run[4]));
table("saved", "runs", ["When", "Configuration", "Build", "Skipped", "Test time saved", ""],
  (/** @type {typeof runs[0]} */ run) => [new Date(run[0]).toLocaleString(), run[1], run[2], number(run[3]), duration(run[4]), element("meter", { value: run[4] / mostSaved, ariaHidden: "true" })],
  run => `${run[1]} ${run[2]}`).show(runs);

const inState = (/** @type {string} */ state) => number(data.plan.filter((/** @type {Pair} */ pair) => pair[2] === state).length);
const covered = methods.filter(method => method[3] > 0).length;
document.title = byId("title").textContent = `${data.project}: test impact`;
byId("figures").append(...[
  [comparison.missing ? "–" : `${number(comparison.tests.length)} of ${number(comparison.total)}`, "tests recommended"],
  [`${inState("passed")} passed`, `${inState("active")} active, ${inState("failed")} failed`],
  [percent(covered, methods.length), `of ${number(methods.length)} functions covered${data.stale ? `; ${number(data.stale)} tests due` : ""}`],
  [duration(runs.reduce((sum, run) => sum + run[4], 0)), `of test time saved in ${runs.length} ${runs.length === 1 ? "run" : "runs"}`],
].map(([figure, meaning]) => element("div", {}, element("b", {}, figure), element("span", {}, meaning))));
