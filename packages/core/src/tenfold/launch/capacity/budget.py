"""An itemized requirement for one resource, beside that resource's capacity."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from tabulate import tabulate


class Unit(Enum):
    """The bytes in a unit. Memory is reported in GiB, and disk space in GB."""

    GiB = 2**30
    GB = 10**9

    def format_bytes(self, byte_count: float) -> str:
        """Return `byte_count` in this unit, or below 0.1 of it in the next smaller one."""
        if byte_count >= self.value / 10:
            return f"{byte_count / self.value:,.1f} {self.name}"
        return f"{byte_count / self.value ** (2 / 3):.1f} {self.name.replace('G', 'M')}"


@dataclass(frozen=True)
class Allocation:
    """One line of a budget."""

    name: str
    expected_bytes: float
    minimum_bytes: float = 0  # a lower bound, which alone can cause a refusal
    phase: str = ""  # allocations of different phases never coexist; one without a phase is always present
    remedies: tuple[str, ...] = ()  # config changes that make it smaller
    is_offloaded: bool = False  # whether a GPU worker keeps it in host memory


@dataclass
class Budget:
    """The allocations on one GPU, in the hosts' memory, or on one file system."""

    title: str
    unit: Unit
    capacity_bytes: float | None  # None if unknown
    allocations: list[Allocation] = field(default_factory=list)
    remedies: tuple[str, ...] = ()  # changes that raise the capacity

    @property
    def expected_bytes(self) -> float:
        return sum(item.expected_bytes for item in self._select_peak(lambda item: item.expected_bytes))

    @property
    def minimum_bytes(self) -> float:
        return sum(item.minimum_bytes for item in self._select_peak(lambda item: item.minimum_bytes))

    @property
    def is_exceeded(self) -> bool:
        """Whether even the lower bound is above the capacity."""
        return self.capacity_bytes is not None and self.minimum_bytes > self.capacity_bytes

    @property
    def may_be_exceeded(self) -> bool:
        return self.capacity_bytes is not None and self.expected_bytes > self.capacity_bytes

    def _select_peak(self, get_bytes: Callable[[Allocation], float]) -> list[Allocation]:
        """Return the allocations that are present in the phase with the largest total."""
        phases = dict.fromkeys(item.phase for item in self.allocations)
        candidates = ([item for item in self.allocations if item.phase in ("", phase)] for phase in phases)
        return max(candidates, key=lambda items: sum(map(get_bytes, items)), default=[])

    def describe_shortage(self) -> str:
        """Return the figures of an exceeded budget, and the keys to change."""
        format_bytes = self.unit.format_bytes
        items = [item for item in self._select_peak(lambda item: item.minimum_bytes) if item.minimum_bytes > 0]
        items.sort(key=lambda item: -item.minimum_bytes)
        remedies = dict.fromkeys([*self.remedies, *(remedy for item in items for remedy in item.remedies)])
        return (
            f"{self.title}: at least {format_bytes(self.minimum_bytes)} is needed, and "
            f"{format_bytes(self.capacity_bytes or 0)} is available "
            f"({'; '.join(f'{item.name}: {format_bytes(item.minimum_bytes)}' for item in items)}). "
            f"To make it fit: {'; '.join(remedies)}."
        )

    def format_table(self) -> str:
        """Return the allocations, their peak and the capacity as a text table."""

        def format_bytes(byte_count: float) -> str:
            return "-" * (byte_count < 0) + self.unit.format_bytes(abs(byte_count)) if byte_count else ""

        rows = [
            [item.name, item.phase, format_bytes(item.expected_bytes), format_bytes(item.minimum_bytes)]
            for item in self.allocations
        ]
        rows.append(["Peak", "", format_bytes(max(0, self.expected_bytes)), format_bytes(max(0, self.minimum_bytes))])
        capacity = "unknown" if self.capacity_bytes is None else self.unit.format_bytes(self.capacity_bytes)
        rows.append(["Available", "", capacity, ""])
        table = tabulate(rows, ["", "Phase", "Expected", "At least"], colalign=["left", "left", "right", "right"])
        return f"{self.title}\n{table}"
