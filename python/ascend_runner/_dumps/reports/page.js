"use strict";
// Text from the data only ever goes into textContent.
const $ = (id) => document.getElementById(id);
const page = JSON.parse($("data").textContent);
const nodes = page.nodes;
const ROW_HEIGHT = 24;
const SEVERITY = { match: 0, ok: 0, fused: 0, rounding: 0, unchecked: 1, unpaired: 2, affected: 2, tie: 2.5, differs: 3, wrong: 3, cause: 3 };
const isFault = (verdict) => SEVERITY[verdict] === SEVERITY.differs;
const colour = (verdict) => getComputedStyle(document.body).getPropertyValue(`--${verdict}`);

function element(tag, className, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

function show(value, digits = 6) {
  if (Array.isArray(value)) return `[${value.join(", ")}]`;
  if (typeof value !== "number" || (Number.isInteger(value) && Math.abs(value) < 1e9)) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(digits - 1) : String(+value.toPrecision(digits));
}

for (const node of nodes) {
  node.up = nodes[node.parent];
  node.depth = node.up ? node.up.depth + 1 : 0;
  node.label = node.up ? node.op.slice(node.op.lastIndexOf("/") + 1) : node.op;
  node.worst = node.rows.length || !SEVERITY[node.verdict] ? node.verdict : "match";
  if (node.up) node.up.hasChildren = true;
}
for (const node of nodes.toReversed()) {
  const counts = node.up && (node.kind !== "kernel" || isFault(node.worst));
  if (counts && SEVERITY[node.worst] > SEVERITY[node.up.worst]) node.up.worst = node.worst;
}

// ---- The tree. Only the rows in view exist, so its length does not matter.

let listed = [];
let selected;

function list() {
  const wanted = $("filter").value.trim().toLowerCase();
  for (const node of nodes) node.isWanted = false;
  for (const node of nodes.toReversed()) {
    const isHidden = $("faults").checked && !SEVERITY[node.worst];
    node.isWanted ||= !isHidden && (!wanted || node.op.toLowerCase().includes(wanted));
    if (node.isWanted && node.up) node.up.isWanted = true;
  }
  listed = nodes.filter((node) => {
    node.isListed = node.isWanted && (!node.up || (node.up.isListed && node.up.isOpen));
    return node.isListed;
  });
  $("rows").style.height = `${listed.length * ROW_HEIGHT}px`;
  drawTree();
}

function toggle(node, isOpen = !node.isOpen) {
  node.isOpen = isOpen;
  list();
}

function drawTree() {
  const first = Math.floor($("tree").scrollTop / ROW_HEIGHT);
  const inView = listed.slice(first, first + Math.ceil($("tree").clientHeight / ROW_HEIGHT) + 1);
  const rowOf = (node, offset) => {
    const row = element("div", "row");
    row.setAttribute("role", "treeitem");
    row.setAttribute("aria-selected", node === selected);
    if (node.hasChildren) row.setAttribute("aria-expanded", Boolean(node.isOpen));
    row.style.top = `${(first + offset) * ROW_HEIGHT}px`;
    row.style.paddingLeft = `${4 + node.depth * 14}px`;
    const arrow = element("span", "toggle", node.hasChildren ? (node.isOpen ? "▾" : "▸") : "");
    arrow.onclick = (event) => (event.stopPropagation(), toggle(node));
    const error = element("span", "dim", node.error ? show(node.error, 2) : "");
    row.append(arrow, element("span", "name", node.label), error, element("span", `verdict ${node.worst}`, node.worst));
    row.onclick = () => select(node);
    return row;
  };
  $("rows").replaceChildren(...inView.map(rowOf));
}

function select(node) {
  selected = node;
  for (let above = node.up; above; above = above.up) above.isOpen = true;
  list();
  const tree = $("tree"), top = listed.indexOf(node) * ROW_HEIGHT;
  if (top >= 0 && (top < tree.scrollTop || top + ROW_HEIGHT > tree.scrollTop + tree.clientHeight)) {
    tree.scrollTop = top - tree.clientHeight / 2;
    drawTree();
  }
  drawDetail(node);
  drawPlot();
}

// ---- One node's tensors.

function heatMap({ size, grid: [height, width], cells }) {
  const canvas = element("canvas", "heat");
  [canvas.width, canvas.height] = [width, height];
  canvas.style.width = `${Math.min(512, width * 32)}px`;
  canvas.style.height = `${Math.min(160, height * 20)}px`;
  const context = canvas.getContext("2d");
  const most = Math.log(Math.max(10, ...cells.filter((cell) => cell < 1e30)));
  cells.forEach((cell, at) => {
    const lightness = cell > 1 ? 82 - 50 * Math.min(1, Math.log(cell) / most) : 100 - 12 * cell;
    context.fillStyle = `hsl(${cell > 1 ? 356 : 210} 72% ${lightness}%)`;
    context.fillRect(at % width, Math.floor(at / width), 1, 1);
  });
  const caption = `${size[0]} × ${size[1]}. Red is past the tolerance, and darker is further.`;
  return [canvas, element("div", "dim", caption)];
}

const IN_HEADING = ["name", "verdict", "reason", "kind", "unreadable", "golden_op", "golden_name"];

function drawDetail(node) {
  const rows = node.rows.map((at) => ({ at, ...Object.fromEntries(page.columns.map((key, i) => [key, page.rows[at][i]])) }));
  // Outputs come last in a node, and what is wrong with them is what the reader came for.
  rows.sort((a, b) => SEVERITY[b.verdict] - SEVERITY[a.verdict] || (isFault(a.verdict) ? b.at - a.at : 0));
  const sectionOf = ({ at, ...row }) => {
    const section = element("section"), heading = element("h3", "", `${row.name} `), figures = element("dl");
    heading.append(element("span", row.verdict, row.verdict));
    for (const [key, value] of Object.entries(row)) {
      const isEmptyCount = value === 0 && /nans|infinities/.test(key);
      if (value === null || isEmptyCount || IN_HEADING.includes(key)) continue;
      const figure = element("div");
      figure.append(element("dt", "", key.replaceAll("_", " ")), element("dd", "", show(value)));
      figures.append(figure);
    }
    section.append(heading, element("div", "", row.reason ?? ""));
    section.append(...(page.heat_maps[at] ? heatMap(page.heat_maps[at]) : []), figures);
    if (row.golden_op && row.golden_op !== node.op) section.append(element("div", "dim", `Golden: ${row.golden_op}`));
    return section;
  };
  $("detail").replaceChildren(element("h2", "", node.op), ...rows.slice(0, 500).map(sectionOf));
  if (rows.length > 500) $("detail").append(element("div", "dim", `and ${rows.length - 500} more`));
  $("detail").scrollTop = 0;
}

// ---- Error along the run, on a logarithmic scale. Each column of pixels shows its worst operator.

const operators = nodes.filter((node) => node.kind === "operator");
const errorOf = (node) => (node.error === "inf" ? Infinity : (node.error ?? 0));
const LEFT = 50;
let columns = [];

function drawPlot() {
  const canvas = $("plot"), [width, height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const finite = operators.flatMap((node) => [errorOf(node), node.band ?? 0]).filter((error) => error > 0 && error < Infinity);
  const high = Math.ceil(Math.log10(finite.reduce((a, b) => Math.max(a, b), finite[0] ?? 1)));
  const low = Math.max(high - 12, Math.min(high - 2, Math.floor(Math.log10(finite.reduce((a, b) => Math.min(a, b), 1)))));
  const yOf = (error) => (error ? 8 + (height - 34) * Math.min(1, Math.max(0, (high - Math.log10(error)) / (high - low))) : height - 8);
  const xOf = (index) => LEFT + ((index + 0.5) / operators.length) * (width - LEFT);
  context.font = "11px system-ui, sans-serif";
  const step = Math.ceil((high - low) / 6), levels = [[0, "0"]];
  for (let power = high; power >= low; power -= step) levels.push([10 ** power, `1e${power}`]);
  for (const [level, label] of levels) {
    context.fillStyle = colour("line");
    context.fillRect(LEFT, Math.round(yOf(level)), width, 1);
    context.fillStyle = colour("dim");
    context.fillText(label, 8, yOf(level) + 4);
  }
  context.fillStyle = colour("band");
  const bands = [];
  operators.forEach((node, index) => {
    const [from, to] = [index - 0.5, index + 0.5].map((at) => Math.floor(xOf(at)));
    for (let x = from; x <= Math.max(from, to - 1); x++) bands[x] = Math.max(bands[x] ?? 0, node.band ?? 0);
  });
  bands.forEach((band, x) => band && context.fillRect(x, yOf(band), 1, height - 8 - yOf(band)));
  columns = [];
  const isWorse = (a, b) => SEVERITY[a.verdict] - SEVERITY[b.verdict] || errorOf(a) - errorOf(b);
  operators.forEach((node, index) => {
    const x = Math.round(xOf(index));
    if (!columns[x] || isWorse(node, columns[x]) > 0) columns[x] = node;
  });
  context.fillStyle = "#0969da";
  if (operators.includes(selected)) context.fillRect(xOf(operators.indexOf(selected)), 0, 1, height);
  const radius = operators.length > 200 ? 1.6 : 3.5;
  const colours = Object.fromEntries(Object.keys(SEVERITY).map((verdict) => [verdict, colour(verdict)]));
  columns.forEach((node, x) => {
    context.fillStyle = colours[node.verdict];
    context.beginPath();
    context.arc(x, yOf(errorOf(node)), node.verdict === "cause" ? 5 : radius, 0, 2 * Math.PI);
    context.fill();
  });
}

function nearest(x) {
  for (let distance = 0; distance < $("plot").clientWidth; distance++) {
    const node = columns[Math.round(x) - distance] ?? columns[Math.round(x) + distance];
    if (node) return node;
  }
}

const PLOT_CAPTION = `${page.error}, in order of execution. Click to open one.`;
$("plot").onmousemove = (event) => {
  const node = nearest(event.offsetX);
  if (node) $("hover").textContent = `${node.op}: ${node.verdict}, ${show(node.error ?? "no figure", 3)}`;
};
$("plot").onmouseleave = () => ($("hover").textContent = PLOT_CAPTION);
$("plot").onclick = (event) => operators.length && select(nearest(event.offsetX));
$("tree").onscroll = drawTree;
$("tree").onkeydown = (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key], open = { ArrowRight: true, ArrowLeft: false }[event.key];
  if (move && listed.length) select(listed[listed.indexOf(selected) + move] ?? selected);
  else if (open !== undefined && selected) toggle(selected, open);
  else return;
  event.preventDefault();
};
$("faults").onchange = list;
$("filter").oninput = () => {
  if ($("filter").value.trim()) for (const node of nodes) node.isOpen = node.kind === "scope";
  $("tree").scrollTop = 0;
  list();
};
onresize = () => (drawTree(), drawPlot());

document.title = $("title").textContent = page.title;
$("headline").textContent = page.lines[0];
const titles = page.lines.filter((line) => /^[A-Z][a-z ]+:$/.test(line));
const split = titles.length ? page.lines.indexOf(titles[0]) : page.lines.length;
$("summary").textContent = page.lines.slice(1, split).join("\n");
$("more").hidden = !titles.length;
$("more").open = titles.some((title) => title.startsWith("Not "));
$("more").firstChild.textContent = titles.map((title) => title.slice(0, -1)).join(", ");
$("more").lastChild.textContent = page.lines.slice(split).join("\n");
$("hover").textContent = PLOT_CAPTION;
const first = nodes.find((node) => node.op === page.focus) ?? nodes.find((node) => isFault(node.verdict)) ?? nodes[0];
if (first) select(first);
