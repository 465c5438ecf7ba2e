"""Times contenders in turns, so that drift in the machine's speed hits all of them alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpucomm._cli.output import figure_text

_FEWEST_SAMPLES = 5
_SAMPLES_AIMED_AT = 25
MOST_NOISE = 0.1  # of a ratio that is to be trusted

# Does its work the given number of times, and returns the seconds that one time took.
TimedRun = Callable[[int], float]


@dataclass(frozen=True)
class Timing:
    """Seconds for one operation. Each sample is the mean of `repeats` operations."""

    median: float
    lower_quartile: float
    upper_quartile: float
    samples: int
    repeats: int

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        return (self.upper_quartile - self.lower_quartile) / 2 / self.median

    @property
    def noise(self) -> float:
        """Half the median's 95% confidence interval, as a fraction of it: a box plot's notch."""
        return 3.14 * self.spread / math.sqrt(self.samples)


def noise_of(*timings: Timing) -> float:
    """The same for a product or a quotient of their medians."""
    return math.hypot(*(timing.noise for timing in timings))


def ratio_text(figure: float, noise: float) -> str:
    return figure_text(figure) + "?" * (noise > MOST_NOISE)


class Ratio(float):
    """Of two medians. As text, it is marked if it is too noisy to trust."""

    noise: float

    def __new__(cls, above: Timing, below: Timing) -> "Ratio":
        ratio = super().__new__(cls, above.median / below.median)
        ratio.noise = noise_of(above, below)
        return ratio

    def __str__(self) -> str:
        return ratio_text(self, self.noise)


def measure(
    contenders: Mapping[str, TimedRun],
    seconds: float,
    *,
    agree: Callable[[float], float] = float,
    progress: Callable[[float], None] = lambda fraction: None,
) -> dict[str, Timing]:
    """Warm up, then sample for about `seconds`, but a few times at least.

    Where several processes take part, `agree` returns the same one's value in all of them.
    """
    start = time.perf_counter()
    sample_seconds = seconds / len(contenders) / _SAMPLES_AIMED_AT
    repeats = {name: _warm_up(run, sample_seconds, agree) for name, run in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    gc.disable()
    try:
        while True:
            elapsed = agree((time.perf_counter() - start) / seconds)
            done = min(elapsed, len(samples[order[0]]) / _FEWEST_SAMPLES)
            if done >= 1:
                break
            progress(done)
            for name in order:
                samples[name].append(contenders[name](repeats[name]))
            order.append(order.pop(0))
    finally:
        gc.enable()
    return {name: _summarise(samples[name], repeats[name]) for name in contenders}


def _warm_up(run: TimedRun, sample_seconds: float, agree: Callable[[float], float]) -> int:
    """Returns how many repeats fill a sample."""
    run(1)  # first use sets up pools and mappings
    repeats = 1
    while True:
        start = time.perf_counter()
        run(repeats)
        took = agree(time.perf_counter() - start)
        if took >= sample_seconds / 4:
            return max(round(repeats * sample_seconds / took), 1)
        repeats *= 4


def _summarise(samples: list[float], repeats: int) -> Timing:
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, lower, upper, len(samples), repeats)
