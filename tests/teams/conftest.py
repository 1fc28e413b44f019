from tests.core.conftest import broker, clock

__all__ = ["broker", "clock"]
