from django.db import models


class Order(models.Model):
    buyer = models.TextField()
    cents = models.IntegerField()
    receipt = models.TextField(default="")


class LedgerLine(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    cents = models.IntegerField()
