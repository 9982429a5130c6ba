from pathlib import Path

FOLDER = Path(__file__).parents[1]

SECRET_KEY = "only for this example"
DEBUG = True
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": FOLDER / "shop.sqlite3",
        "CONN_MAX_AGE": 60,
        # Several processes write to this file.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"},
    }
}

INSTALLED_APPS = ["django_tasks", "duto.django", "shop"]
TASKS = {"default": {"BACKEND": "duto.django.Backend"}}
DUTO_URL = f"sqlite:///{FOLDER / 'duto.db'}"
