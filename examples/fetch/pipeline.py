"""Fetches URLs politely: many at once, at a fixed rate, and later if the server says so."""

from dataclasses import dataclass

import httpx

import duto

app = duto.Pipeline(name="fetch")


@dataclass
class Page:
    url: str
    text: str


@app.filter("urls", to="pages", workers=1, concurrency=10, rate=20, timeout=30)
class Fetch(duto.Filter):
    def __init__(self) -> None:
        self.client = httpx.AsyncClient(follow_redirects=True)

    async def process(self, url: str) -> Page:
        response = await self.client.get(url)
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            # Being told to wait is no failure, so it spends no attempt.
            seconds = response.headers.get("Retry-After", "")
            raise duto.Defer(int(seconds) if seconds.isdecimal() else 10)
        if response.is_client_error:
            raise duto.Reject(f"{url} answered {response.status_code}; a retry would not help.")
        response.raise_for_status()
        return Page(url, response.text)

    async def close(self) -> None:
        await self.client.aclose()
