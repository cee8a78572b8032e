"""Timing baselines in turn, and printing how they compare."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field


@dataclass
class Result:
    seconds: list = field(default_factory=list)
    peak_mib: float | None = None

    @property
    def median(self):
        return statistics.median(self.seconds)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def command(*words):
    """The seconds and the peak MiB of a command. A child of ours would inherit our own peak."""
    with tempfile.NamedTemporaryFile("r") as peak:
        words = ["/usr/bin/time", "-f", "%M", "-o", peak.name, *map(str, words)]
        seconds = timed(subprocess.run, words, stdout=subprocess.DEVNULL, check=True)
        return seconds, int(peak.read()) / 1024


def in_turn(baselines, runs, between=lambda: None):
    """Calls each baseline, which returns seconds or what command() does, `runs` times round."""
    results = {name: Result() for name in baselines}
    for _ in range(runs):
        for name, baseline in baselines.items():
            between()
            os.sync()
            outcome = baseline()
            seconds, peak = outcome if isinstance(outcome, tuple) else (outcome, None)
            results[name].seconds.append(seconds)
            if peak:
                results[name].peak_mib = max(peak, results[name].peak_mib or 0)
    between()
    return results


def heading(text):
    print(f"\n{text}\n{'-' * len(text)}", flush=True)


def verdict(figure, target):
    return f"target {target:.3g}: {'met' if figure <= target else 'MISSED'}"


def show(results, name, beside=None, target=None):
    """One line: the median, the range, the peak, and the ratio to the median of `beside`."""
    result = results[name]
    line = (
        f"{name:38}{result.median:8.3f} s  ({min(result.seconds):.3f} to {max(result.seconds):.3f})"
    )
    line = f"{line:72}" + (f"{result.peak_mib:5.0f} MiB" if result.peak_mib else " " * 9)
    if beside:
        ratio = result.median / results[beside].median
        line += f"  {ratio:.3g}x {beside}" + (f"; {verdict(ratio, target)}" if target else "")
    print(line.rstrip())
    sys.stdout.flush()
