// Handing the token to the browser, which keeps it for this origin alone, as it would not a cookie.

const here = location.origin + location.pathname;

document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const token = event.target.elements.token.value.trim();
  const problem = await check(token);
  document.querySelector("output").textContent = problem ?? "";
  if (problem) return;
  // Unlike fetch, this request leaves its password with the browser.
  const request = new XMLHttpRequest();
  request.open("GET", here, true, "duto", encodeURIComponent(token));
  request.onloadend = () => location.replace(`${here}?basic${location.hash}`);
  request.send();
};

/** First, since a wrong password would bring up the browser's own dialog. */
async function check(token) {
  const secret = btoa(String.fromCharCode(...new TextEncoder().encode(`duto:${token}`)));
  const headers = { Authorization: `Basic ${secret}`, "X-Duto": "1" };
  const response = await fetch(here, { headers }).catch(() => null);
  if (response?.ok) return null;
  return response?.status === 401 ? "That is not the token." : "The dashboard does not answer.";
}
