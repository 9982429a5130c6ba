"""A web shop's back end: it takes an order, reports its progress, and returns the PDF."""

import asyncio
from dataclasses import asdict
from pathlib import Path

import msgspec
from pipeline import DELIVERY_FOLDER, Order, app
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

import duto

PATIENCE_SECONDS = 30


async def submit(request: Request) -> Response:
    try:
        order = msgspec.json.decode(await request.body(), type=Order)
    except msgspec.DecodeError as error:
        raise HTTPException(400, str(error)) from None
    if order.book not in {path.name for path in Path().glob("*.pdf")}:
        raise HTTPException(404, "The shop has no such book.")
    job = await app.pipe("orders").asubmit(order, reply="receipts")
    return JSONResponse({"id": job.id}, 202)


def find(request: Request) -> duto.Job:
    try:
        return app.job(request.path_params["id"])
    except duto.UsageError:
        raise HTTPException(404, "There is no such order.") from None


def status(request: Request) -> Response:
    return JSONResponse(asdict(find(request).status()))


def cancel(request: Request) -> Response:
    return JSONResponse({"cancelled": find(request).cancel()})


async def download(request: Request) -> Response:
    job = await asyncio.to_thread(find, request)
    try:
        name = await job.aresult(timeout=PATIENCE_SECONDS)
    except duto.JobFailed as failure:
        raise HTTPException(422, failure.error) from None
    except TimeoutError:
        raise HTTPException(503, "The book is not ready yet.", {"Retry-After": "5"}) from None
    return FileResponse(DELIVERY_FOLDER / name, filename=name)


shop = Starlette(
    routes=[
        Route("/orders", submit, methods=["POST"]),
        Route("/orders/{id}", status, methods=["GET"]),
        Route("/orders/{id}", cancel, methods=["DELETE"]),
        Route("/orders/{id}/book.pdf", download),
    ]
)
