import duto
from shop.models import LedgerLine, Order
from shop.tasks import write_receipt

app = duto.Pipeline(name="shop", database="django")
paid = app.pipe("paid")


@app.filter("paid", transaction=True)
def book(order_id: int) -> None:
    order = Order.objects.get(id=order_id)
    LedgerLine.objects.create(order=order, cents=order.cents)
    write_receipt.enqueue(order.id)  # It commits with the ledger line.
