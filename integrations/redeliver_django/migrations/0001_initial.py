from typing import Any

from django.db import migrations, models

from _redeliver_effects.database import CREATE_TRIGGER, DROP_TRIGGER, POSTGRESQL


class RunOnPostgreSQL(migrations.RunSQL):
    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if schema_editor.connection.vendor == POSTGRESQL:
            super().database_forwards(app_label, schema_editor, from_state, to_state)

    def database_backwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if schema_editor.connection.vendor == POSTGRESQL:
            super().database_backwards(app_label, schema_editor, from_state, to_state)


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="InboxRecord",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("format", models.SmallIntegerField()),
                ("source", models.TextField(null=True)),
                ("subscription", models.TextField(null=True)),
                ("key", models.TextField()),
                ("expires_at", models.BigIntegerField()),
            ],
            options={"db_table": "redeliver_inbox", "default_permissions": ()},
        ),
        migrations.AddIndex("InboxRecord", models.Index(fields=["expires_at"], name="redeliver_inbox_expiry")),
        migrations.CreateModel(
            name="OutboxMessage",
            fields=[
                ("seq", models.BigAutoField(primary_key=True, serialize=False)),
                ("format", models.SmallIntegerField()),
                ("destination", models.TextField()),
                ("message_id", models.TextField()),
                ("key", models.TextField(null=True)),
                ("body", models.BinaryField()),
                ("fields", models.TextField()),
                ("created_at", models.BigIntegerField()),
                ("refusals", models.IntegerField()),
                ("retry_at", models.BigIntegerField(null=True)),
                ("set_aside_at", models.BigIntegerField(null=True)),
                ("error", models.TextField(null=True)),
            ],
            options={"db_table": "redeliver_outbox", "default_permissions": ()},
        ),
        migrations.AddIndex(
            "OutboxMessage",
            models.Index(fields=["key"], name="redeliver_outbox_waiting", condition=models.Q(retry_at__isnull=False)),
        ),
        RunOnPostgreSQL(list(CREATE_TRIGGER), [DROP_TRIGGER], hints={"model_name": "outboxmessage"}),
    )
