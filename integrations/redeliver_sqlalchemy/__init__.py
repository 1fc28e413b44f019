"""The inbox and the outbox for SQLAlchemy."""
