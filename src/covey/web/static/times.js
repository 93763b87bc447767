// Formats timestamps as local or relative times. The hub renders only absolute ones, so that its HTML is stable.

const relativeFormat = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const dateFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const timeFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const MIN_BAR_PERCENT = 1;

function formatRelativeTime(time) {
  const seconds = (time - Date.now()) / 1000;
  if (Math.abs(seconds) > 14 * 86400) return dateFormat.format(time);
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  return unit ? relativeFormat.format(Math.round(seconds / size), unit) : "just now";
}

function formatDuration(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${seconds}s`;
  return minutes < 60 ? `${minutes}m ${seconds % 60}s` : `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

const getElapsedMs = ({ dateTime, dataset: { endTime } }) =>
  Math.max(0, (endTime ? new Date(endTime) : Date.now()) - new Date(dateTime));

// Positions the timeline's bars consecutively, each with a width proportional to its phase's duration.
function layOutDurationBars(root) {
  const bars = [...root.querySelectorAll(".duration-bar rect")];
  const durations = bars.map((bar) => 1 + getElapsedMs(bar.closest("summary").querySelector(".duration time")));
  const totalMs = durations.reduce((sum, length) => sum + length, 0);
  let start = 0;
  for (const [index, bar] of bars.entries()) {
    const percent = (100 * durations[index]) / totalMs;
    bar.setAttribute("x", `${Math.min(start, 100 - MIN_BAR_PERCENT)}%`);
    bar.setAttribute("width", `${Math.max(percent, MIN_BAR_PERCENT)}%`);
    start += percent;
  }
}

export function renderTimes(root = document) {
  for (const element of root.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const { format } = element.dataset;
    let text;
    if (format === "elapsed") text = formatDuration(getElapsedMs(element));
    else text = format === "clock" ? timeFormat.format(time) : formatRelativeTime(time);
    if (element.textContent !== text) element.textContent = text;
    element.title ||= `${dateFormat.format(time)} ${timeFormat.format(time)}`;
  }
  layOutDurationBars(root);
  for (const element of root.querySelectorAll("[data-origin]:empty")) element.textContent = location.origin;
}
