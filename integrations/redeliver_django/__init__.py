"""The inbox and the outbox for Django."""
