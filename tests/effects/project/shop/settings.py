import os
from urllib.parse import urlsplit


def _database(url):
    if url.startswith("sqlite"):
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": url.partition(":///")[2], "OPTIONS": {"timeout": 60}}
    parts = urlsplit(url)
    login = {"USER": parts.username, "PASSWORD": parts.password, "HOST": parts.hostname, "PORT": parts.port}
    return {"ENGINE": "django.db.backends.postgresql", "NAME": parts.path[1:], "CONN_MAX_AGE": None, **login}


DATABASES = {"default": _database(os.environ["SHOP_DATABASE"]), "billing": _database("sqlite:///billing.db")}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = ["redeliver_django", "shop"]
USE_TZ = True
