"""The doctor's results as text."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from gpucomm._cli.doctor.findings import NO_SHARING, Attempt, Finding, Link, Rank

_MOST_IN_A_GRID = 12
_MOST_PAIRS_NAMED = 8


def _numbers(numbers: list[int]) -> str:
    """As in 0-3,8."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def rank_lines(ranks: list[Rank]) -> Iterator[str]:
    for rank in ranks:
        gpu = "no GPU"
        if rank.gpu is not None:
            gpu = f"{rank.gpu['name']} (device {rank.gpu['ordinal']} of {len(rank.visible_gpus)})"
        yield f"Rank {rank.rank}: {rank.host}, cores {_numbers(rank.cores)}, {gpu}"


def route_lines(links: list[Link], size: int) -> Iterator[str]:
    """`links` are in order."""
    yield "The route of a large device message:"
    if size <= _MOST_IN_A_GRID:
        width = max(len(link.route or "") for link in links) + 2
        yield " " * 10 + "".join(f"to {dest}".ljust(max(width, 7)) for dest in range(size))
    for source in range(size):
        taken = [link.route or "none" for link in links[source * size : (source + 1) * size]]
        if size <= _MOST_IN_A_GRID:
            cells = "".join(route.ljust(max(width, 7)) for route in taken)
        else:
            cells = "; ".join(
                f"{route} to {_numbers([n for n, each in enumerate(taken) if each == route])}"
                for route in dict.fromkeys(taken)
            )
        yield f"  from {source:<2} {cells}"
    yield from ("", "Test patterns, by pairs of sender and receiver:")
    outcomes: dict[str, Counter[str]] = {}
    for link in links:
        for name, attempt in link.attempts.items():
            outcomes.setdefault(name, Counter())[attempt.outcome] += 1
    for name, tally in sorted(outcomes.items()):
        yield _tally_line(name, tally)


def service_lines(services: dict[str, list[Attempt]]) -> Iterator[str]:
    yield "A large Allreduce and a shared array, by ranks:"
    for name, attempts in services.items():
        yield _tally_line(name, Counter(attempt.outcome for attempt in attempts))


def _tally_line(name: str, tally: Counter[str]) -> str:
    return f"  {name:<14}{', '.join(f'{outcome}: {n}' for outcome, n in tally.items())}"


def finding_lines(finding: Finding) -> Iterator[str]:
    label = "Missing" if finding.kind == NO_SHARING else "Slower"
    yield f"{'Problem' if finding.is_problem else label}: {finding.text}"
    if finding.pairs and all(source == dest for source, dest in finding.pairs):
        yield f"  Ranks: {_numbers([source for source, _ in finding.pairs])}"
    elif finding.pairs:
        named = [f"{source} to {dest}" for source, dest in finding.pairs[:_MOST_PAIRS_NAMED]]
        more = len(finding.pairs) - len(named)
        yield f"  Pairs: {', '.join(named)}" + (f", and {more} more" if more else "")
    yield from textwrap.wrap(
        finding.cure,
        100,
        initial_indent="  Cure: ",
        subsequent_indent=" " * 8,
        break_on_hyphens=False,
        break_long_words=False,
    )


def verdict(findings: list[Finding]) -> str:
    if problems := sum(finding.is_problem for finding in findings):
        return f"Found {problems} problem{'s' if problems > 1 else ''}."
    return "Every pattern that was sent arrived intact."
