"""One filter's recent figures, summed over runners."""

from msgspec import Struct

from duto.constraint.observation import Observed
from duto.constraint.samples import Activity, percentile


class Measurements(Struct, kw_only=True):
    workers: int
    rate: float
    """Messages a second."""
    median: float | None
    """Seconds for one call, as is `p95`."""
    p95: float | None
    wait: float | None
    """The mean seconds from a message's send to its claim."""
    outputs_per_input: float | None
    busy: float
    """A share of its workers' time, as are the rest."""
    cpu: float
    starved: float
    blocked: float


def measure(observed: Observed) -> Measurements:
    totals = observed.totals
    return Measurements(
        workers=observed.workers,
        rate=observed.rate,
        median=percentile(totals.took, 0.5),
        p95=percentile(totals.took, 0.95),
        wait=totals.waited / totals.claimed if totals.claimed else None,
        outputs_per_input=totals.gave / totals.consumed if totals.consumed else None,
        busy=observed.share(Activity.BUSY),
        cpu=observed.cores / max(observed.workers, 1),
        starved=observed.share(Activity.STARVED),
        blocked=observed.share(Activity.BLOCKED),
    )
