"""Compute the geometry of the report's line charts. The HTML template draws them as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 48, 344, 10, 190
"""The edges of the plot area, in SVG units."""
MAX_POINTS = 300
MAX_POINTS_WITH_MARKERS = 30


class Tick(NamedTuple):
    position: float
    text: str


class Line(NamedTuple):
    run_index: int
    points: list[tuple[float, float]]
    has_markers: bool


class Chart(NamedTuple):
    title: str
    x_title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line]


def _compute_ticks(max_value: float) -> np.ndarray:
    """Return evenly spaced round numbers from 0 to at least `max_value`."""
    min_step = (max_value if max_value > 0 else 1) / 5
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    return step * np.arange(math.ceil(5 * min_step / step - 1e-9) + 1)


def _format_tick(value: float) -> str:
    unit, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return f"{value / unit:.4g}{suffix}"


def build_time_chart(title: str, series: Sequence[Sequence[tuple[float, float]]]) -> Chart | None:
    """Plot one line for each run's (seconds, value) pairs, on axes that start at 0. Return None if all are empty."""
    points_by_run = {
        run_index: _downsample_points(np.array(pairs, float)) for run_index, pairs in enumerate(series) if pairs
    }
    if not points_by_run:
        return None
    max_seconds, max_value = np.concatenate(list(points_by_run.values())).max(0)
    unit, unit_name = (
        (3600, "hours") if max_seconds > 7200 else (60, "minutes") if max_seconds > 300 else (1, "seconds")
    )
    x_ticks, y_ticks = _compute_ticks(max_seconds / unit), _compute_ticks(max_value)

    def scale_x(x: np.ndarray) -> list[float]:
        return (LEFT + x / x_ticks[-1] * (RIGHT - LEFT)).round(1).tolist()

    def scale_y(y: np.ndarray) -> list[float]:
        return (BOTTOM - y / y_ticks[-1] * (BOTTOM - TOP)).round(1).tolist()

    return Chart(
        title,
        f"{unit_name} of training",
        list(map(Tick, scale_x(x_ticks), map(_format_tick, x_ticks))),
        list(map(Tick, scale_y(y_ticks), map(_format_tick, y_ticks))),
        [
            Line(
                run_index,
                list(zip(scale_x(points[:, 0] / unit), scale_y(points[:, 1]), strict=True)),
                len(points) <= MAX_POINTS_WITH_MARKERS,
            )
            for run_index, points in points_by_run.items()
        ],
    )


def _downsample_points(pairs: np.ndarray) -> np.ndarray:
    """Average consecutive points down to MAX_POINTS, so that a long log gives a small page."""
    return np.array([chunk.mean(0) for chunk in np.array_split(pairs, min(len(pairs), MAX_POINTS))])
