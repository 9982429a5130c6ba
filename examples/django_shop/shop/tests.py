from django.test import TestCase
from django_tasks import default_task_backend

import duto.testing
from shop.pipeline import app


class Orders(TestCase):
    def setUp(self):
        self.box = self.enterContext(duto.testing.sandbox(app))
        self.tasks = self.enterContext(duto.testing.sandbox(default_task_backend.pipeline))

    def test_an_order_is_booked_and_gets_its_receipt(self):
        id = self.client.post("/orders", {"buyer": "Ann", "cents": 1200}).json()["id"]
        self.assertEqual(self.box.sent("paid"), [id])
        self.assertEqual(self.box.drain().dead, [])
        self.assertEqual(self.tasks.drain().dead, [])
        shown = self.client.get(f"/orders/{id}").json()
        self.assertEqual(shown, {"booked": [1200], "receipt": "Ann paid 12.00"})

    def test_a_declined_order_sends_nothing(self):
        with self.assertLogs("django.request"):
            answer = self.client.post("/orders", {"buyer": "Bo", "cents": 200_000})
        self.assertEqual(answer.status_code, 400)
        self.assertEqual(self.box.sent("paid"), [])
