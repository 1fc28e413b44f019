"""The two tables, for migrations and routers. Write to them only through `once` and `publish`."""

from django.db import models


class InboxRecord(models.Model):
    digest = models.CharField(max_length=64, primary_key=True)
    format = models.SmallIntegerField()
    source = models.TextField(null=True)
    subscription = models.TextField(null=True)
    key = models.TextField()
    expires_at = models.BigIntegerField()

    class Meta:
        db_table = "redeliver_inbox"
        default_permissions = ()
        indexes = (models.Index(fields=["expires_at"], name="redeliver_inbox_expiry"),)


class OutboxMessage(models.Model):
    seq = models.BigAutoField(primary_key=True)
    format = models.SmallIntegerField()
    destination = models.TextField()
    message_id = models.TextField()
    key = models.TextField(null=True)
    body = models.BinaryField()
    fields = models.TextField()
    created_at = models.BigIntegerField()
    refusals = models.IntegerField()
    retry_at = models.BigIntegerField(null=True)
    set_aside_at = models.BigIntegerField(null=True)
    error = models.TextField(null=True)

    class Meta:
        db_table = "redeliver_outbox"
        default_permissions = ()
        indexes = (
            models.Index(fields=["key"], name="redeliver_outbox_waiting", condition=models.Q(retry_at__isnull=False)),
        )
