// Draws each chart from the JSON inside its element.
"use strict";

const INK = "#111827";
const FAINT = "#6b7280";
const RULE = "#e5e7eb";

// Plotly parses some HTML in labels, so users' text is escaped.
const escapeHtml = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const shortenLabel = (text) => (text.length > 64 ? `${text.slice(0, 32)}…${text.slice(-32)}` : text);
const makeAxis = (title, rest) => ({
  title: { text: escapeHtml(title), standoff: 10, font: { size: 13 } }, gridcolor: RULE, zeroline: false, automargin: true, ...rest,
});

function drawPlot(element, traces, layout) {
  const common = {
    font: { family: "system-ui, sans-serif", size: 13, color: INK },
    margin: { l: 60, r: 20, t: 16, b: 50 },
    hoverlabel: { namelength: -1 },
    legend: { font: { size: 12 } },
    height: 420,
  };
  Plotly.react(element, traces, { ...common, ...layout }, { responsive: true, displayModeBar: false });
}

function addChoices(element, names, first, onSelect) {
  const group = Object.assign(document.createElement("div"), { className: "choices" });
  for (const name of names) {
    const button = Object.assign(document.createElement("button"), { textContent: name, ariaPressed: name === first });
    button.onclick = () => {
      for (const other of group.children) other.ariaPressed = other === button;
      onSelect(name);
    };
    group.append(button);
  }
  if (names.length > 1) element.before(group);
}

function drawForest(element, { lines, title, margin }) {
  const traces = lines.flatMap((line, y) => {
    if (line.delta === null) return [];
    const color = line.colour;
    const symbol = line.verdict === "baseline" ? "diamond" : "circle";
    return [
      {
        x: line.interval ?? [], y: [y, y], mode: "lines+markers", hoverinfo: "x",
        line: { color, width: 3 }, marker: { color, size: 3 },
      },
      {
        x: line.differences, y: line.differences.map(() => y + 0.26), mode: "markers",
        marker: { color, size: 4.5, opacity: 0.45 }, hoverinfo: "x",
      },
      {
        x: [line.delta], y: [y], mode: "markers", hoverinfo: "x",
        marker: { color, symbol, size: 11, line: { color: "white", width: 1 } },
      },
    ];
  });
  const label = (line) => (line.heading ? `<b>${escapeHtml(line.label)}</b>` : escapeHtml(line.label));
  const remark = (line, y) => ({
    text: escapeHtml(line.remark), font: { color: line.colour }, showarrow: false,
    xref: "paper", x: 1, xanchor: "left", xshift: 10, y,
  });
  drawPlot(element, traces, {
    height: 30 * Math.max(lines.length, 3) + 80,
    showlegend: false,
    margin: { l: 20, t: 10, b: 60, r: 30 + 7.5 * Math.max(...lines.map((line) => line.remark.length)) },
    xaxis: makeAxis(title, { zeroline: true, zerolinecolor: INK, hoverformat: "+.4f", exponentformat: "e" }),
    yaxis: {
      tickvals: lines.map((_, y) => y), ticktext: lines.map(label), range: [lines.length - 0.4, -0.5],
      showgrid: false, zeroline: false, automargin: true, fixedrange: true, ticklabelstandoff: 10,
    },
    shapes: margin ? [{ type: "rect", x0: -margin, x1: margin, yref: "paper", y0: 0, y1: 1, fillcolor: "#2563eb12", line: { width: 0 }, layer: "below" }] : [],
    annotations: lines.map(remark).filter((note) => note.text),
  });
}

function drawCurves(element, { views, axes, unit, ngrams }) {
  // A run that validates only at its end has a validation point, not a curve.
  const first = views.find((view) => view.curves[0].step.length > 1) ?? views[0];
  const shown = { view: first.name, x: "step" };

  function redraw() {
    const { curves: arms, range } = views.find((view) => view.name === shown.view);
    const traces = arms.flatMap((arm) => {
      const x = arm[shown.x];
      const common = { name: escapeHtml(shortenLabel(arm.label)), legendgroup: arm.label };
      return [
        {
          ...common, x: [...x, ...[...x].reverse()], y: [...arm.low, ...[...arm.high].reverse()], mode: "none",
          fill: "toself", fillcolor: `${arm.colour}24`, showlegend: false, hoverinfo: "skip",
        },
        {
          ...common, x, y: arm.mean, mode: x.length < 25 ? "lines+markers" : "lines",
          line: { color: arm.colour, width: 2 }, marker: { size: 5 },
        },
      ];
    });
    const reference = ([text, y]) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y,
      line: { color: FAINT, width: 1.2, dash: "dot" },
      label: { text, textposition: "end", yanchor: "top", font: { color: FAINT, size: 12 } },
    });
    drawPlot(element, traces, {
      showlegend: arms.length > 1,
      xaxis: makeAxis(shown.x),
      yaxis: makeAxis(unit ? `${shown.view}, ${unit}` : shown.view, { range: range && [...range], hoverformat: ".5g" }),
      shapes: Object.entries(ngrams).map(reference),
    });
  }

  const onSelect = (key) => (value) => {
    shown[key] = value;
    redraw();
  };
  addChoices(element, axes, shown.x, onSelect("x"));
  addChoices(element, views.map((view) => view.name), shown.view, onSelect("view"));
  redraw();
}

// Keep the values that are at least an eighth of the axis apart, so that their labels do not overlap.
function selectTicks(values, toPosition) {
  const [first, ...rest] = [...values].sort((a, b) => a - b);
  const gap = (toPosition(rest.at(-1)) - toPosition(first)) / 8;
  const ticks = [first];
  for (const value of rest) if (toPosition(value) - toPosition(ticks.at(-1)) >= gap) ticks.push(value);
  return ticks;
}

function drawRates(element, { arms, key, scale, joined, unit, ticks: listed = true }) {
  const means = arms.flatMap((arm) => arm.means).filter((mean) => mean !== null);
  // A search also tries values that are far off. The chart opens on those near each arm's best.
  const bests = arms.flatMap((arm) => arm.choice.slice(1));
  const ceiling = means.length > 8 * arms.length ? Math.max(...bests) + 0.12 : Infinity;
  const [low, high] = means.length ? [Math.min(...means), Math.min(Math.max(...means), bests.length ? ceiling : Infinity)] : [0, 1];
  const toAxisValue = (value) => (scale === "category" ? escapeHtml(value) : value);
  const traces = arms.flatMap((arm, index) => {
    const x = arm.values.map(toAxisValue);
    const color = arm.colour;
    const common = { name: escapeHtml(shortenLabel(arm.label)), legendgroup: arm.label };
    const mark = { ...common, mode: "markers", showlegend: false, hoverinfo: "name" };
    const lost = x.filter((_, trial) => arm.lost[trial]);
    const aboveAll = high + (high - low || 0.1) * (0.1 + 0.05 * index);
    return [
      { ...common, x, y: arm.means, mode: joined ? "lines+markers" : "markers", line: { color, width: 2 } },
      { ...mark, x: arm.choice.slice(0, 1).map(toAxisValue), y: arm.choice.slice(1), marker: { color, size: 15, symbol: "circle-open", line: { width: 2 } } },
      { ...mark, x: lost, y: lost.map(() => aboveAll), marker: { color, size: 10, symbol: "x" } },
    ];
  });
  const values = [...new Set(arms.flatMap((arm) => arm.values))];
  const tickvals = listed && scale !== "category" && selectTicks(values, scale === "log" ? Math.log : Number);
  const ticks = tickvals ? { tickvals, ticktext: tickvals.map(String) } : {};
  drawPlot(element, traces, {
    height: 380,
    showlegend: arms.length > 1,
    xaxis: makeAxis(key, { type: scale, ...ticks }),
    yaxis: makeAxis(`validation, ${unit}`, {
      hoverformat: ".4f",
      ...(high < Math.max(...means) && { range: [low - 0.01, high + (high - low) * (0.15 + 0.05 * arms.length)] }),
    }),
  });
}

function drawGain(element, { title, x, mean, low, high }) {
  const band = { x: [...x, ...[...x].reverse()], y: [...low, ...[...high].reverse()] };
  const traces = [
    { ...band, mode: "none", fill: "toself", fillcolor: "#2563eb24", hoverinfo: "skip" },
    { x, y: mean, mode: "lines+markers", line: { color: "#2563eb", width: 2 }, hoverinfo: "x+y" },
  ];
  drawPlot(element, traces, {
    height: 280,
    showlegend: false,
    xaxis: makeAxis(title, { type: "log", dtick: "D2", tickformat: "~g" }),
    yaxis: makeAxis("difference, nats per token", { zeroline: true, zerolinecolor: INK, rangemode: "tozero", hoverformat: "+.4f" }),
  });
}

function drawTable(element, { tables, ...shape }) {
  const names = Object.keys(tables);
  addChoices(element, names, names[0], (name) => drawHeatMap(element, tables[name], shape));
  drawHeatMap(element, tables[names[0]], shape);
}

function drawHeatMap(element, probabilities, { symbols, rows, columns }) {
  const labels = symbols.map(escapeHtml);
  const ticks = {
    tickvals: labels.map((_, index) => index), ticktext: labels, tickfont: { size: 10, family: "monospace" },
    showgrid: false, constrain: "domain",
  };
  const heatMap = {
    type: "heatmap",
    z: probabilities.map((row) => row.map(Math.sqrt)), // so that the rarer pairs show too
    text: probabilities.map((row, before) => row.map((p, next) => `${labels[before]} → ${labels[next]}: ${p}`)),
    hoverinfo: "text",
    zmin: 0,
    zmax: 1,
    colorscale: [[0, "#ffffff"], [0.25, "#bfdbfe"], [0.6, "#2563eb"], [1, "#172554"]],
    colorbar: { thickness: 12, len: 0.6, outlinewidth: 0, tickvals: [0, 0.1, 0.3162, 0.7071, 1], ticktext: ["0", "0.01", "0.1", "0.5", "1"] },
  };
  const side = Math.min(1000, Math.max(420, 11 * labels.length + 100));
  element.style.maxWidth = `${side + 90}px`;
  drawPlot(element, [heatMap], {
    height: side,
    xaxis: makeAxis(columns, { ...ticks, tickangle: labels.some((label) => label.length > 5) ? 90 : 0 }),
    yaxis: makeAxis(rows, { ...ticks, autorange: "reversed", scaleanchor: "x" }),
  });
}

for (const element of document.querySelectorAll(".chart")) {
  const data = JSON.parse(element.firstElementChild.textContent);
  ({ forest: drawForest, curves: drawCurves, rates: drawRates, gain: drawGain, table: drawTable })[data.kind](element, data);
}
