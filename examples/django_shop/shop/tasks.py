from django_tasks import task  # From Django 6: from django.tasks import task

from shop.models import Order


@task
def write_receipt(order_id):
    order = Order.objects.get(id=order_id)
    order.receipt = f"{order.buyer} paid {order.cents / 100:.2f}"
    order.save(update_fields=["receipt"])
