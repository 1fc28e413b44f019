"""The names of the library's headers: format 1."""

from typing import Final


class Header:
    """An adapter stores these like any others. It needs the names only to map them to a broker's own convention.

    Every value is text without NULs. Times are milliseconds since the Unix epoch.
    """

    PREFIX: Final = "redeliver1_"

    ID: Final = "redeliver1_id"
    KEY: Final = "redeliver1_key"
    CONTENT_TYPE: Final = "redeliver1_content_type"
    # JSON: the published properties for which the broker has no field.
    PROPERTIES: Final = "redeliver1_properties"
    # The message came with no id, so a worker made this one up.
    MADE_UP_ID: Final = "redeliver1_made_up_id"
    SEAL: Final = "redeliver1_seal"
    """From `make_seal`: it ties these headers to their message. An adapter adds it, and takes it off again."""

    # On a delayed message: when it is due, and the wait in milliseconds, which bounds a wrong due time.
    DUE: Final = "redeliver1_due"
    DELAY: Final = "redeliver1_delay"

    # On a retry and on a dead letter. ERROR is "Type: message".
    FAILURES: Final = "redeliver1_failures"
    FIRST_FAILED_AT: Final = "redeliver1_first_failed_at"
    ERROR: Final = "redeliver1_error"
    TRACEBACK: Final = "redeliver1_traceback"

    # On a dead letter.
    SOURCE: Final = "redeliver1_source"
    SUBSCRIPTION: Final = "redeliver1_subscription"
    REASON: Final = "redeliver1_reason"
    ERROR_TYPE: Final = "redeliver1_error_type"
    ERROR_MESSAGE: Final = "redeliver1_error_message"
    CALL_SITE: Final = "redeliver1_call_site"
    HOST: Final = "redeliver1_host"
    FAILED_AT: Final = "redeliver1_failed_at"

    # The redrive that last returned this message, so that it does not take the message a second time.
    REDRIVE: Final = "redeliver1_redrive"
    REDRIVES: Final = "redeliver1_redrives"
    """How often the message was redriven."""

    HISTORY: Final = "redeliver1_history"
    """JSON: the first failure and the latest few, each as [attempt, time, type, message]."""

    NOTE: Final = "redeliver1_note"
    """On a delivery: the text that `Consumer.keep` last stored with it."""

    # When an operator changed the message.
    EDITED_AT: Final = "redeliver1_edited_at"
    # When the handler first deferred the message.
    DEFERRED_AT: Final = "redeliver1_deferred_at"
    # When the broker's own count said that this message was around several crashes.
    SUSPECT: Final = "redeliver1_suspect"
