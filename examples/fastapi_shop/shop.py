import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import duto

MOST_CENTS = 100_000

engine = create_async_engine(os.environ.get("SHOP_DATABASE", "sqlite+aiosqlite:///shop.sqlite3"))
app = duto.Pipeline(name="shop", database=engine)
paid = app.pipe("paid")


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Order(Base):
    __tablename__ = "orders"
    buyer: Mapped[str]
    cents: Mapped[int]


class LedgerLine(Base):
    __tablename__ = "ledger"
    order_id: Mapped[int]
    cents: Mapped[int]


@app.filter("paid", to="receipts", transaction=True, concurrency=4)
async def book(order_id: int, *, db: AsyncSession) -> str:
    order = await db.get_one(Order, order_id)
    db.add(LedgerLine(order_id=order.id, cents=order.cents))
    return f"{order.buyer} paid {order.cents / 100:.2f}"


@asynccontextmanager
async def lifespan(_):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


class NewOrder(BaseModel):
    buyer: str
    cents: int


@api.post("/orders", status_code=201)
async def place_order(new: NewOrder):
    async with AsyncSession(engine) as session, session.begin():
        session.add(order := Order(buyer=new.buyer, cents=new.cents))
        await session.flush()
        job = await paid.asubmit(order.id, reply="receipts", connection=session)
        if order.cents > MOST_CENTS:
            raise HTTPException(402, "The card was declined.")  # Both are undone.
    return {"job": job.id}


@api.get("/receipts/{job_id}")
def await_receipt(job_id: str):
    try:
        return app.job(job_id).result(timeout=30)
    except duto.JobTimeout as error:
        raise HTTPException(504, str(error)) from None
    except duto.UsageError as error:
        raise HTTPException(404, str(error)) from None


@api.get("/ledger")
async def ledger():
    async with AsyncSession(engine) as session:
        return list(await session.scalars(select(LedgerLine.cents).order_by(LedgerLine.order_id)))
