"""The stored verdict of `regressions --confirm`."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from longwatch.results.hotspots import Hotspots


class ProofVerdict(StrEnum):
    CONFIRMED = "confirmed"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, kw_only=True)
class Proof:
    """What measuring two commits side by side showed of one series: a change or, with `is_failure`, a new failure."""

    series_id: int
    base: str
    head: str
    verdict: ProofVerdict
    base_value: float | None
    head_value: float | None
    ratio: float | None
    threshold: float  # The smallest change that counted, as a fraction.
    created_at: datetime
    interval: tuple[float, float] | None = None
    note: str = ""
    is_failure: bool = False
    is_narrowed: bool = True  # False while the commits between are still to be bisected.
    hotspots: Hotspots | None = None

    @property
    def question(self) -> tuple[int, str, str, bool]:
        return self.series_id, self.base, self.head, self.is_failure

    @property
    def confirms(self) -> bool:
        return self.verdict is ProofVerdict.CONFIRMED

    @property
    def refutes(self) -> bool:
        return self.verdict is ProofVerdict.REFUTED
