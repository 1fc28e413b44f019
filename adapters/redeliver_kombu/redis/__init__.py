"""Redis and Valkey, alone, under Sentinel or as a cluster, with kombu's envelope and key names."""

from redeliver_kombu.redis._adapter import RedisAdapter

__all__ = ["RedisAdapter"]
