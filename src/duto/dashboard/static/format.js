// Numbers and times in words.

const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const time = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const date = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const count = (number) => whole.format(number);
export const amount = (number) => (number < 10_000 ? rounded : short).format(number);
export const brief = (number) => (number < 10_000 ? whole : short).format(number);
export const percent = (share) => `${Math.round(share * 100)}%`;
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const seconds = (isoDate) => Date.parse(isoDate) / 1000;
export const clock = (seconds) => time.format(seconds * 1000);
export const moment = (seconds) => date.format(seconds * 1000);

export function duration(seconds) {
  if (seconds === 0) return "0";
  if (seconds < 0.001) return `${amount(seconds * 1e6)} µs`;
  if (seconds < 1) return `${amount(seconds * 1000)} ms`;
  if (seconds < 120) return `${amount(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${amount(seconds / 3600)} h`;
}
