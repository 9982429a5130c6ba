// Asking the server. A failure is an Error whose message can be shown.

const TOAST_MS = 6000;
let toastTimer;

export const get = (name, query = {}) => request(`api/${name}?${new URLSearchParams(query)}`);

export const post = (name, body) =>
  request(`api/${name}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

/** Make a change, say how it went, and have the page read everything again. */
export async function act(name, body, describe) {
  toast("Working…");
  try {
    toast(describe(await post(name, body)));
  } catch (error) {
    toast(error.message);
  }
  toastTimer = setTimeout(toast, TOAST_MS, "");
  dispatchEvent(new Event("changed"));
}

/** Have the page drawn again from what it already knows. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** The address of a view. */
export const link = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

function toast(text) {
  clearTimeout(toastTimer);
  document.getElementById("toast").textContent = text;
}

async function request(path, options) {
  // Not from the document's address, as fetch refuses one that holds a password.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, options).catch(() => {
    throw new Error("The dashboard's server does not answer. Is it still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
