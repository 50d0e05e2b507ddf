// Every page can be read without this script. It adds the theme switch, copy buttons, the search shortcut,
// live regions, the chart's zoom and keys, and the marking of alerts.
"use strict";

const DEFAULT_REFRESH_INTERVAL_S = 2;

function selectAll(selector, parent = document) {
  return [...parent.querySelectorAll(selector)];
}

// Theme, copying and searching

function applySavedTheme() {
  if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
}

function toggleTheme() {
  const theme = document.documentElement.dataset.theme;
  const isDark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = isDark ? "light" : "dark";
  applySavedTheme();
}

function copyCommand(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  // The clipboard API is missing on plain HTTP.
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
}

function focusSearchOnSlash(event) {
  const searchBox = document.querySelector("[type=search]");
  if (event.key !== "/" || !searchBox || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  searchBox.focus();
}

// Keeps empty filters out of the URL.
function removeEmptyFilters({ target, formData }) {
  if (target.role !== "search") return;
  for (const [name, value] of [...formData]) {
    if (!value) formData.delete(name);
  }
}

// Live regions: an element with an id and `data-live`, whose value is the interval in seconds

function scheduleRefresh() {
  const regions = selectAll("[data-live]");
  if (regions.length === 0) return;
  const intervalSeconds = regions[0].dataset.live || DEFAULT_REFRESH_INTERVAL_S;
  setTimeout(async () => {
    await refreshRegions(regions);
    scheduleRefresh();
  }, 1000 * intervalSeconds);
}

async function refreshRegions(regions) {
  // Replacing an element would clear the user's selection.
  if (document.hidden || !getSelection().isCollapsed) return;
  const response = await fetch(location.href).catch(() => null);
  if (!response?.ok) return;
  const newPage = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const region of regions) replaceRegion(region, newPage.getElementById(region.id));
}

// Keeps the tables' scroll positions and the keyboard's focus.
function replaceRegion(region, newRegion) {
  if (!newRegion || newRegion.isEqualNode(region)) return;
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const scrollPositions = selectAll(".scroll", region).map((table) => table.scrollLeft);
  region.replaceWith(newRegion);
  for (const [index, table] of selectAll(".scroll", newRegion).entries()) {
    table.scrollLeft = scrollPositions[index] ?? 0;
  }
  if (!focused) return;
  const isCounterpart = (element) => element.href === focused.href && element.className === focused.className;
  selectAll(focused.tagName, newRegion).find(isCounterpart)?.focus({ preventScroll: true });
}

// The chart

function setUpChart(chart) {
  const nights = selectAll(".night");
  chart.parentElement.addEventListener("pointerover", showDescription);
  chart.parentElement.addEventListener("focusin", showDescription);
  chart.addEventListener("keydown", (event) => moveFocus(event, nights));
  setUpZoom(chart, nights);
}

function showDescription({ target }) {
  const link = target.closest("a");
  if (link) document.getElementById("readout").textContent = link.getAttribute("aria-label");
}

// Only the focused night is in the tab order.
function moveFocus(event, nights) {
  const index = nights.indexOf(event.target);
  if (index < 0 || event.altKey) return;
  const indexByKey = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: nights.length - 1 };
  const nextNight = nights[indexByKey[event.key]];
  if (!nextNight) return;
  event.preventDefault();
  event.target.tabIndex = -1;
  nextNight.tabIndex = 0;
  nextNight.focus();
}

// Dragging across several nights loads the page again with only those.
function setUpZoom(chart, nights) {
  const selection = document.getElementById("selection");
  let dragStartIndex = null;
  let isZooming = false;

  function getNightIndex({ clientX }) {
    const { left, width } = chart.parentElement.getBoundingClientRect();
    const index = Math.floor(((clientX - left) / width) * nights.length);
    return Math.max(0, Math.min(nights.length - 1, index));
  }

  function getDraggedRange(event) {
    const index = getNightIndex(event);
    return { firstIndex: Math.min(dragStartIndex, index), lastIndex: Math.max(dragStartIndex, index) };
  }

  function drawSelection(firstIndex, nightCount) {
    selection.setAttribute("x", `${(100 * firstIndex) / nights.length}%`);
    selection.setAttribute("width", `${(100 * nightCount) / nights.length}%`);
  }

  function startDrag(event) {
    const isPrimaryButton = event.button === 0;
    dragStartIndex = isPrimaryButton ? getNightIndex(event) : null;
    isZooming = false;
  }

  function continueDrag(event) {
    if (dragStartIndex === null) return;
    const { firstIndex, lastIndex } = getDraggedRange(event);
    drawSelection(firstIndex, lastIndex - firstIndex + 1);
  }

  function endDrag(event) {
    if (dragStartIndex === null) return;
    const { firstIndex, lastIndex } = getDraggedRange(event);
    dragStartIndex = null;
    drawSelection(0, 0);
    isZooming = event.type === "pointerup" && firstIndex < lastIndex;
    if (!isZooming) return;
    const url = new URL(location.href);
    url.searchParams.set("first", nights[firstIndex].dataset.position);
    url.searchParams.set("last", nights[lastIndex].dataset.position);
    location.href = url;
  }

  // Each night is a link, which the browser would drag, or follow when the drag ends.
  chart.addEventListener("dragstart", (event) => event.preventDefault());
  chart.addEventListener("click", (event) => {
    if (isZooming) event.preventDefault();
  });
  chart.addEventListener("pointerdown", startDrag);
  addEventListener("pointermove", continueDrag);
  addEventListener("pointerup", endDrag);
  addEventListener("pointercancel", endDrag);
}

// Marking an alert

function setUpMarking(form) {
  form.elements.token.value = localStorage.token ?? "";
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      await saveMark(form);
      location.reload();
    } catch (error) {
      form.querySelector(".problem").textContent = `Not saved. ${error.message}`;
    }
  });
}

// Remembers the token once the server has accepted it.
async function saveMark(form) {
  const { token, mark, note, link } = Object.fromEntries(new FormData(form));
  const response = await fetch(form.dataset.to, {
    method: "PUT",
    headers: { Authorization: `Bearer ${token.trim()}`, "Content-Type": "application/json" },
    body: JSON.stringify({ mark: mark || null, note, link }),
  });
  if (!response.ok) throw new Error((await response.json()).detail);
  localStorage.token = token;
}

applySavedTheme(); // before the first paint
// These listen on the window, so that they also serve the elements that a refresh brings.
addEventListener("click", ({ target }) => {
  if (target.id === "theme") toggleTheme();
  else if (target.matches("[data-copy]")) copyCommand(target);
});
addEventListener("keydown", focusSearchOnSlash);
addEventListener("formdata", removeEmptyFilters, { capture: true });
addEventListener("DOMContentLoaded", () => {
  selectAll("#chart").forEach(setUpChart);
  selectAll("#mark").forEach(setUpMarking);
  scheduleRefresh();
});
