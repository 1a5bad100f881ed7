"""A judge that reports the tokens of each rating, so that methods can be compared at equal cost."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tenfold.agents.judge import Criterion, Judge, VerdictRequest

_token_counts: ContextVar[list[int]] = ContextVar("token_counts")  # of the rating in progress in this asyncio task


@dataclass(eq=False)
class Scorer(Judge):
    """A cached verdict counts with the tokens that it took when it was first requested."""

    async def rate_with_cost(self, context: str, entry: str, criterion: Criterion) -> tuple[float | None, int]:
        """Return the result of `rate`, and its prompt and completion tokens."""
        token_counts: list[int] = []
        _token_counts.set(token_counts)
        rating = await self.rate(context, entry, criterion)
        return rating, sum(token_counts)

    async def fetch_verdict(self, request: list[Any], ask: VerdictRequest, needed: bool = True) -> tuple[Any, int]:
        verdict, token_count = await super().fetch_verdict(request, ask, needed)
        _token_counts.get([]).append(token_count)
        return verdict, token_count
