// Choosing the view, and keeping it live. A view has `load`, to fetch, and `draw`.

import { get, link } from "./api.js";
import { deadView } from "./dead.js";
import { html, render, sentence } from "./dom.js";
import { brief, clock, counted } from "./format.js";
import { pipelineView } from "./pipeline.js";
import { traceView } from "./trace.js";

const POLL_MS = 1000;
const LEAST_WIDTH = 260;
const VIEWS = new Map([["pipeline", pipelineView], ["dead", deadView], ["trace", traceView]]);

let viewName, view, overview, trouble, timer;
let turn = 0;

function navigate() {
  const [, name, subject = ""] = location.hash.split("/");
  viewName = VIEWS.has(name) ? name : "pipeline";
  view = VIEWS.get(viewName)(decoded(subject));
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
  try {
    const fresh = await get("overview");
    if (mine !== turn) return;
    overview = fresh;
    if (!document.querySelector(".view")) draw();
    await view.load(overview);
    trouble = undefined;
  } catch (error) {
    trouble = error.message;
  }
  if (mine !== turn) return;
  timer = setTimeout(poll, POLL_MS);
  draw();
}

function draw() {
  const main = document.querySelector("main");
  const width = Math.max(main.clientWidth, LEAST_WIDTH);
  const since = overview && ` This is how things stood at ${clock(overview.read_at)}.`;
  render(document.querySelector("header"), heading());
  render(
    main,
    trouble && html("p", { class: "trouble", role: "alert" }, sentence(trouble), since),
    overview && html("div", { key: location.hash, class: "view" }, view.draw(overview, width)),
  );
}

function heading() {
  const dead = Object.values(overview?.status.pipes ?? {}).reduce((n, pipe) => n + pipe.dead, 0);
  const tab = (name, ...label) =>
    html("a", { href: link(name), "aria-current": name === viewName && "page" }, label);
  const runners = overview?.status.runners;
  const names = overview?.pipelines.filter((name) => name !== "default") ?? [];
  const facts = [...names, overview?.broker, runners != null && counted(runners, "runner")];
  const light = trouble ? "bad" : runners > 0 ? "good" : "";
  return [
    html("h1", {}, html("img", { src: "static/icon.svg", alt: "" }), "Duto"),
    html(
      "nav",
      {},
      tab("pipeline", "Pipeline"),
      tab("dead", "Dead letters", dead > 0 && html("span", { class: "badge bad" }, brief(dead))),
      tab("trace", "Trace"),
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
addEventListener("changed", () => {
  view.forget?.();
  poll();
});
document.addEventListener("visibilitychange", poll);
navigate();
