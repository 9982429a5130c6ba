from django.core.exceptions import BadRequest
from django.db import connection, transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.pipeline import paid

MOST_CENTS = 100_000


@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(buyer=request.POST["buyer"], cents=int(request.POST["cents"]))
    paid.send(order.id, connection=connection)
    if order.cents > MOST_CENTS:
        raise BadRequest("The card was declined.")  # The order and its message are both undone.
    return JsonResponse({"id": order.id}, status=201)


def show_order(request, id):
    order = get_object_or_404(Order, id=id)
    booked = [line.cents for line in order.lines.all()]
    return JsonResponse({"booked": booked, "receipt": order.receipt})


urlpatterns = [path("orders", place_order), path("orders/<int:id>", show_order)]
