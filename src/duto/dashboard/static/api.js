// Asking the server. A failure is an Error whose message can be shown.

const READ_MS = 15_000;

export const address = (name, query = {}) => `api/${name}?${new URLSearchParams(query)}`;

export const get = (name, query) =>
  request(address(name, query), { signal: AbortSignal.timeout(READ_MS) });

export const post = (name, body) =>
  request(`api/${name}`, { method: "POST", body: JSON.stringify(body) });

/** Have the page drawn again from what it already knows. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** Have the page read everything again. */
export const reload = () => dispatchEvent(new Event("reload"));

/** The address of a view. */
export const link = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

/** The answer, or the server's refusal as `problem`. Any other failure makes the page stale. */
export const orProblem = (asked) =>
  asked.catch((error) => {
    if (error.status !== 400) throw error;
    return { problem: error.message };
  });

async function request(path, options) {
  // Not from the document's address, as fetch refuses one that holds a password.
  const url = new URL(path, location.origin + location.pathname);
  const headers = { "Content-Type": "application/json", "X-Duto": "1" };
  const silence = () => {
    throw new Error("The dashboard's server does not answer. Is it still running?");
  };
  const response = await fetch(url, { ...options, headers }).catch(silence);
  const { ok, status } = response;
  if (!response.headers.has("X-Duto")) {
    throw new Error(`The dashboard's server does not answer. A proxy gave HTTP ${status} instead.`);
  }
  if (!ok) throw Object.assign(new Error(await response.text().catch(silence)), { status });
  return response.json().catch(silence);
}
