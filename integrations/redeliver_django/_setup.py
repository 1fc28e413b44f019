"""The entry point that the `redeliver` command calls before it imports a Django project's module."""

import os

import django
from django.apps import apps

from redeliver import ConfigurationError


def setup() -> None:
    if apps.ready:
        return
    settings = os.environ["DJANGO_SETTINGS_MODULE"]
    try:
        django.setup()
    except ModuleNotFoundError as error:
        if not f"{settings}.".startswith(f"{error.name}."):
            raise
        raise ConfigurationError(
            f"DJANGO_SETTINGS_MODULE names {settings}, and there is no such module; run this beside manage.py"
        ) from None
