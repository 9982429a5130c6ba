// Choosing the view, and keeping it live. A view has `load`, to fetch, and `draw`.

import { noteFresh } from "./actions.js";
import { get, link } from "./api.js";
import { deadView } from "./dead.js";
import { html, render, sentence } from "./dom.js";
import { brief, clock, counted } from "./format.js";
import { groupsView } from "./groups.js";
import { jobsView } from "./jobs.js";
import { keysView } from "./keys.js";
import { pipelineView } from "./pipeline.js";
import { profileView } from "./profile.js";
import { runsView } from "./runs.js";
import { traceView } from "./trace.js";

const POLL_MS = 1000;
const SILENCE_MS = 3000;
const LEAST_WIDTH = 260;
const VIEWS = new Map([
  ["pipeline", pipelineView],
  ["dead", deadView],
  ["trace", traceView],
  ["jobs", jobsView],
  ["runs", runsView],
  ["groups", groupsView],
  ["keys", keysView],
  ["profile", profileView],
]);

let viewName, view, overview, trouble, timer;
let turn = 0;

function navigate() {
  const [, name, subject = "", detail = ""] = location.hash.split("/");
  viewName = VIEWS.has(name) ? name : "pipeline";
  view = VIEWS.get(viewName)(decoded(subject), decoded(detail));
  draw();
  poll();
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

async function poll() {
  const mine = ++turn;
  clearTimeout(timer);
  if (document.hidden && overview) return;
  timer = setTimeout(markSilent, SILENCE_MS);
  let failure;
  try {
    const [fresh, fleet] = await Promise.all([get("overview"), get("fleet")]);
    if (mine !== turn) return;
    overview = { ...fresh, fleet };
    if (!document.querySelector(".view")) draw();
    await view.load(overview);
  } catch (error) {
    failure = error;
  }
  if (mine !== turn) return;
  // The token has changed, and the server's own page asks for the new one.
  if (failure?.status === 401) return location.reload();
  trouble = failure?.message;
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
  noteFresh();
  draw();
}

function markSilent() {
  trouble ??= "The dashboard's server, or its broker, has not answered for some seconds.";
  draw();
}

function draw() {
  const main = document.querySelector("main");
  const width = Math.max(main.clientWidth, LEAST_WIDTH);
  const stale = overview && html("b", {}, `This page is stale: it shows how things stood at ${clock(overview.read_at)}. `);
  render(document.querySelector("header"), heading());
  render(
    main,
    trouble && html("p", { class: "trouble", role: "alert" }, stale, sentence(trouble)),
    overview && html("div", { key: location.hash, class: "view" }, view.draw(overview, width)),
  );
}

function heading() {
  const dead = Object.values(overview?.status.pipes ?? {}).reduce((n, pipe) => n + pipe.dead, 0);
  const tab = (name, ...label) =>
    html("a", { href: link(name), "aria-current": name === viewName && "page" }, label);
  const runners = overview?.status.runners;
  const names = overview?.pipelines.filter((name) => name !== "default") ?? [];
  const facts = [trouble && overview && "Stale", ...names, overview?.broker, runners != null && counted(runners, "runner")];
  const light = trouble ? "bad" : runners > 0 ? "good" : "";
  return [
    html("h1", {}, html("img", { src: "static/icon.svg", alt: "" }), "Duto"),
    html(
      "nav",
      {},
      tab("pipeline", "Pipeline"),
      tab("dead", "Dead letters", dead > 0 && html("span", { class: "badge bad" }, brief(dead))),
      tab("trace", "Trace"),
      tab("jobs", "Jobs"),
      tab("runs", "Runs"),
    ),
    html(
      "p",
      { class: `facts ${light}` },
      facts.filter(Boolean).join(" · "),
      overview && html("time", { title: "When these figures were read" }, ` · ${clock(overview.read_at)}`),
    ),
  ];
}

addEventListener("hashchange", navigate);
addEventListener("redraw", draw);
addEventListener("resize", draw);
addEventListener("reload", poll);
document.addEventListener("visibilitychange", poll);
// Left by the sign-in page.
if (location.search) history.replaceState(null, "", `./${location.hash}`);
navigate();
