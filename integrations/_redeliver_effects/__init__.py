"""What `redeliver_sqlalchemy` and `redeliver_django` share. It is private, and it imports neither library."""
