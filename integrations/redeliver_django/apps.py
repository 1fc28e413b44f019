from django.apps import AppConfig


class RedeliverConfig(AppConfig):
    name = "redeliver_django"
    verbose_name = "redeliver"
