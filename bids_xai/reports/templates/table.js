// Sorting and filtering the table of scans. The state is stored in the history, so Back restores it.
"use strict";
const compareText = new Intl.Collator("en", { numeric: true }).compare;
const NUMBER = String.raw`([-+]?(?:\d+\.?\d*|\.\d+))`;
const COMPARISONS = [
  [`(?:>=|=>|≥|atleast|from)${NUMBER}|${NUMBER}(?:\\+|(?:or|and)(?:more|over|above|older))`, (value, limit) => value >= limit],
  [`(?:<=|=<|≤|atmost|upto)${NUMBER}|${NUMBER}(?:or|and)(?:less|under|below|younger)`, (value, limit) => value <= limit],
  [`(?:>|over|above)${NUMBER}`, (value, limit) => value > limit],
  [`(?:<|under|below)${NUMBER}`, (value, limit) => value < limit],
];
const getValue = (cell) => cell.dataset.value ?? cell.textContent;
const getTitle = (heading) => heading.querySelector("button").textContent;

// Returns a predicate on cells for ">70", "70+", "60 to 70", "n/a" or one number as it is displayed,
// or null if `text` is not a number filter.
function parseNumberFilter(text) {
  const normalised = text.toLowerCase().replaceAll("−", "-").replaceAll(",", ".").replace(/\s/g, "");
  const matchNumbers = (pattern) => normalised.match(`^(?:${pattern})$`)?.slice(1).filter(Boolean).map(Number);
  const testValue = (isMatch) => (cell) => getValue(cell) !== "" && isMatch(Number(getValue(cell)));
  if (normalised === "n/a") return (cell) => getValue(cell) === "";
  const bounds = matchNumbers(`${NUMBER}(?:to|-|–|\\.\\.)${NUMBER}`);
  if (bounds) return testValue((value) => value >= Math.min(...bounds) && value <= Math.max(...bounds));
  for (const [pattern, compare] of COMPARISONS) {
    const limits = matchNumbers(pattern);
    if (limits) return testValue((value) => compare(value, limits[0]));
  }
  const numbers = matchNumbers(`=?${NUMBER}`);
  return numbers ? (cell) => Number(cell.textContent.replace("−", "-")) === numbers[0] : null;
}

function parseFilter(heading, text) {
  if (heading.matches(".number")) return parseNumberFilter(text);
  if (heading.matches(".choice")) return (cell) => (cell.textContent || "none") === text;
  const words = text.toLowerCase().split(/\s+/);
  return (cell) => words.every((word) => cell.textContent.toLowerCase().includes(word));
}

function createFilterControl(heading, rows) {
  const isChoice = heading.matches(".choice");
  const control = document.createElement(isChoice ? "select" : "input");
  control.setAttribute("aria-label", `Filter by ${getTitle(heading)}`);
  if (!isChoice) return Object.assign(control, { type: "search", placeholder: "Filter", autocomplete: "off" });
  const values = new Set(rows.map((row) => row.cells[heading.cellIndex].textContent || "none"));
  control.append(new Option("All", ""), ...[...values].sort(compareText).map((value) => new Option(value)));
  return control;
}

for (const table of document.querySelectorAll(".sortable")) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headings = [...table.tHead.rows[0].cells];
  const scrollContainer = table.parentElement;
  const status = scrollContainer.previousElementSibling;
  const doubtfulCheckbox = document.getElementById(`${table.id}-doubtful`);
  const controls = headings.map((heading) => createFilterControl(heading, rows));
  const state = history.state?.[table.id] ?? { filters: headings.map(() => ""), onlyDoubtful: false, column: null, sign: 1 };
  const filterRow = Object.assign(table.tHead.insertRow(), { className: "filters" });

  // A filter that cannot be parsed is reported, and hides no row.
  function applyFilters() {
    const predicates = state.onlyDoubtful ? [(row) => row.matches(".doubtful")] : [];
    const descriptions = state.onlyDoubtful ? ["only doubtful"] : [];
    const errors = [];
    headings.forEach((heading, column) => {
      const text = state.filters[column].trim();
      const isMatch = text && parseFilter(heading, text);
      controls[column].setAttribute("aria-invalid", isMatch === null);
      if (isMatch) {
        predicates.push((row) => isMatch(row.cells[column]));
        descriptions.push(`${getTitle(heading)}: ${text}`);
      } else if (text) {
        errors.push(`${getTitle(heading)}: “${text}” is not understood, and is ignored. Try 70, >70, 70+ or 60 to 70.`);
      }
    });
    for (const row of rows) row.hidden = !predicates.every((isMatch) => isMatch(row));
    const matchCount = rows.filter((row) => !row.hidden).length;
    const summary = predicates.length ? `${matchCount} of ${rows.length} scans match (${descriptions.join("; ")}).` : "";
    status.textContent = [...errors, summary].join(" ").trim();
  }

  // Empty cells go last, in either direction.
  function sortRows() {
    const heading = headings[state.column];
    const compare = heading.matches(".number") ? (a, b) => a - b : compareText;
    const keyedRows = rows.map((row) => [getValue(row.cells[state.column]), row]);
    keyedRows.sort(([a], [b]) => (a && b ? state.sign * compare(a, b) : !a - !b));
    body.replaceChildren(...keyedRows.map(([, row]) => row));
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
  }

  const saveState = () => history.replaceState({ ...history.state, [table.id]: state }, "");
  function updateState(changes, updateRows) {
    Object.assign(state, changes);
    updateRows();
    scrollContainer.scrollTop = 0;
    saveState();
  }

  addEventListener("hashchange", saveState);
  doubtfulCheckbox.checked = state.onlyDoubtful;
  doubtfulCheckbox.onchange = () => updateState({ onlyDoubtful: doubtfulCheckbox.checked }, applyFilters);
  headings.forEach((heading, column) => {
    const control = filterRow.insertCell().appendChild(controls[column]);
    control.value = state.filters[column];
    control.oninput = () => updateState({ filters: state.filters.with(column, control.value) }, applyFilters);
    heading.onclick = () => updateState({ sign: state.column === column ? -state.sign : 1, column }, sortRows);
  });
  new ResizeObserver(() => table.style.setProperty("--heading-height", `${table.tHead.offsetHeight}px`)).observe(table.tHead);
  if (state.column !== null) sortRows();
  applyFilters();
}
