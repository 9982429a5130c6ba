"""An APP for `duto run`, which sets Django up before it imports any of the project's code."""

from duto.django.choosing import chosen_pipeline

app = chosen_pipeline()
