"""How many tokens this node has spent on others in the last hour. No I/O."""

MINUTES = 60


class Quota:
    def __init__(self, tokens_an_hour: int) -> None:
        self._limit = tokens_an_hour
        self._by_minute: dict[int, int] = {}

    def left(self, now: float) -> int:
        first = int(now // 60) - MINUTES
        self._by_minute = {at: spent for at, spent in self._by_minute.items() if at > first}
        return self._limit - sum(self._by_minute.values())

    def spend(self, tokens: int, now: float) -> None:
        minute = int(now // 60)
        self._by_minute[minute] = self._by_minute.get(minute, 0) + tokens
