// Figures as people read them. A figure that the broker does not have is a dash.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));

export const count = orDash(whole.format);

export const number = orDash((value) => (value > 0 && value < 0.001 ? value.toExponential(1) : compact.format(value)));

export const rate = orDash((value) => `${number(value)}/s`);

export const percent = orDash((share) => `${share < 0.1 ? Number((100 * share).toFixed(1)) : count(100 * share)}%`);

export const bytes = orDash((value) => {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  for (; value >= 999.5 && units.length > 1; units.shift()) value /= 1000;
  return `${(units[0] === "B" ? whole : short).format(value)} ${units[0]}`;
});

export const byteRate = orDash((value) => `${bytes(value)}/s`);

export const duration = orDash((seconds) => {
  if (seconds > 0 && seconds < 0.9995) return `${short.format(Number((1000 * seconds).toFixed(2)))} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 120) return `${count(seconds)} s`;
  if (seconds < 7200) return `${count(seconds / 60)} min`;
  return seconds < 172_800 ? `${short.format(seconds / 3600)} h` : `${short.format(seconds / 86_400)} days`;
});

const time = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** The time of day where the reader is, from seconds since 1970. */
export const clock = orDash((seconds) => time.format(1000 * seconds));

export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
