"""The plots of the reports, as PNG bytes. They use no global matplotlib state."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from PIL import Image

from deftly.specs import ActionDim, Array

BLUE = "#2563eb"
ORANGE = "#ea580c"


def _create_grid(row_count: int, column_count: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def create_figure(column_count: int, width: float, height: float) -> tuple[Figure, Any]:
    """Return a figure of `width` by `height` inches, and its single row of panels, whose axes are hidden."""
    figure, (panels,) = _create_grid(1, column_count, width, height)
    for panel in panels:
        panel.set_axis_off()
    return figure, panels


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _set_labels(axis: Any, x_label: str, y_label: str) -> None:
    # Labels contain user text, in which a dollar sign must not start mathtext.
    axis.set_xlabel(x_label, parse_math=False)
    axis.set_ylabel(y_label, parse_math=False)


def plot_curves(history: Sequence[Mapping[str, float]]) -> bytes:
    """Plot each scalar in `history` against the training step."""
    names = [name for name in history[0] if name not in ("step", "wall_time")]
    figure, axes = _create_grid(1, len(names), 10, 2.8)
    for axis, name in zip(axes[0], names, strict=True):
        steps, values = zip(*((row["step"], row[name]) for row in history if name in row), strict=True)
        axis.plot(steps, values, color=BLUE, marker="." * (len(steps) < 30))
        axis.set_yscale("log" if name == "loss" and min(values) > 0 else "linear")
        _set_labels(axis, "step", name.replace("_", " "))
    return encode_png(figure)


def plot_chunks(samples: Sequence[Mapping[str, Any]], dims: Sequence[ActionDim]) -> bytes:
    """Plot sampled and demonstrated action chunks, in one column per entry of `samples`.

    The first row shows the dimension with the highest variance over time, and the second shows it against the
    dimension with the next highest.
    """
    figure, axes = _create_grid(min(len(dims), 2), len(samples), 10, 2.9 * min(len(dims), 2))
    labels = [dim.name if dim.unit == "unknown" else f"{dim.name} ({dim.unit})" for dim in dims]
    for column, sample in zip(axes.T, samples, strict=True):
        sampled = np.array(sample["sampled"])
        demonstrated = np.array(sample["demonstrated"])
        first_dim, *other_dims = np.argsort(-sampled.std(0).mean(0))
        steps = np.arange(len(demonstrated))
        views = [
            (steps, sampled[..., first_dim].T, steps, demonstrated[:, first_dim], "steps ahead", labels[first_dim])
        ]
        if other_dims:
            x, y = sorted([first_dim, other_dims[0]])
            views.append(
                (sampled[..., x].T, sampled[..., y].T, demonstrated[:, x], demonstrated[:, y], labels[x], labels[y])
            )
        for axis, (sampled_x, sampled_y, demonstrated_x, demonstrated_y, *names) in zip(column, views, strict=True):
            axis.plot(sampled_x, sampled_y, ".-", color=BLUE, alpha=0.25, linewidth=1, markersize=2)
            axis.plot(demonstrated_x, demonstrated_y, ".-", color=ORANGE, linewidth=1.5)
            _set_labels(axis, *names)
        column[0].set_title(f"Episode {sample['episode']}, step {sample['frame']}", fontsize=10)
    return encode_png(figure)


class TradeOffPoint(NamedTuple):
    """A sampler configuration's latency, and its metric `value` with a confidence `interval`."""

    series: str
    steps: int
    milliseconds: float
    value: float
    interval: tuple[float, float]


def plot_trade_off(points: Sequence[TradeOffPoint], selected_index: int, metric_name: str) -> bytes:
    """Plot the metric against latency, with one line per series, and circle the point at `selected_index`."""
    figure, axes = _create_grid(1, 1, 8, 4.2)
    axis = axes[0, 0]
    for series in dict.fromkeys(point.series for point in points):
        line = sorted(point for point in points if point.series == series)
        _, _, latencies, values, intervals = map(np.array, zip(*line, strict=True))
        axis.errorbar(
            latencies, values, np.abs(intervals.T - values), fmt="o-", capsize=3, elinewidth=0.8, label=series
        )
    for point in points:
        axis.annotate(
            str(point.steps), (point.milliseconds, point.value), (5, 4), textcoords="offset points", fontsize=8
        )
    axis.plot(points[selected_index].milliseconds, points[selected_index].value, "ko", markersize=16, fillstyle="none")
    axis.set_xscale("log")
    axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.xaxis.set_minor_formatter(NullFormatter())
    axis.legend(frameon=False)
    _set_labels(axis, "milliseconds per chunk", metric_name)
    return encode_png(figure)


def plot_bars(names: Sequence[str], series: Mapping[str, Sequence[float]], metric_name: str) -> bytes:
    figure, axes = _create_grid(1, 1, 5.2, 1 + 0.12 * len(names) * (1 + len(series)) ** 0.7)
    axis = axes[0, 0]
    thickness = 0.8 / len(series)
    for index, ((label, values), color) in enumerate(zip(series.items(), (BLUE, ORANGE), strict=False)):
        axis.barh(np.arange(len(names)) + index * thickness, values, thickness, color=color, label=label)
    axis.set_yticks(np.arange(len(names)) + (len(series) - 1) * thickness / 2, names, fontsize=8, parse_math=False)
    axis.invert_yaxis()
    if len(series) > 1:
        axis.legend(frameon=False)
    _set_labels(axis, metric_name, "")
    return encode_png(figure)


def plot_predictions(recorded: Array, start_steps: Array, sampled: Array, names: Sequence[str]) -> bytes:
    """Plot the highest-variance dimensions of `recorded` ``(T, A)``, and chunks `sampled` ``(N, horizon, A)``."""
    dims = np.sort(np.argsort(-recorded.std(0))[:6])
    column_count = min(len(dims), 2)
    row_count = -(-len(dims) // column_count)
    figure, axes = _create_grid(row_count, column_count, 10, 2 * row_count)
    for axis, dim in zip(axes.flat, dims, strict=False):
        axis.plot(recorded[:, dim], color=ORANGE)
        axis.plot(start_steps + np.arange(sampled.shape[1])[:, None], sampled[..., dim].T, color=BLUE, linewidth=1)
        _set_labels(axis, "step", names[dim])
    return encode_png(figure)


def plot_signals(features: Mapping[str, Array], marked_steps: Sequence[int]) -> bytes:
    """Plot one episode's `features`, each ``(T, ...)``, with a dashed line at each of `marked_steps`."""
    figure, axes = _create_grid(1, len(features), 10, 2.6)
    for axis, (key, values) in zip(axes[0], features.items(), strict=True):
        axis.plot(values.reshape(len(values), -1)[:, :64], linewidth=1)
        for step in set(marked_steps):
            axis.axvline(step, color="black", linestyle="--", linewidth=0.8)
        _set_labels(axis, "step", key)
    return encode_png(figure)


def plot_lengths(episode_lengths: Array) -> bytes:
    figure, axes = _create_grid(1, 1, 10, 2)
    axes[0, 0].stairs(episode_lengths, np.arange(len(episode_lengths) + 1) - 0.5, fill=True, color=BLUE)
    axes[0, 0].locator_params(integer=True)
    _set_labels(axes[0, 0], "episode", "steps")
    return encode_png(figure)


def encode_image(image: Array) -> bytes:
    """Encode a uint8 `image` ``(H, W, 3)`` as PNG."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "png")
    return buffer.getvalue()


def plot_trajectory(states: Array, paths: Mapping[str, tuple[int, int]]) -> bytes:
    """Plot each named pair of dimensions of `states` ``(T, D)`` as a 2D path, or else the first six over time."""
    figure, axes = _create_grid(1, 1, 3, 3)
    axis = axes[0, 0]
    for name, (x, y) in paths.items():
        (line,) = axis.plot(states[:, x], states[:, y], label=name)
        axis.plot(states[0, x], states[0, y], "o", color=line.get_color())
    if paths:
        axis.set_aspect("equal", adjustable="datalim")
        axis.legend(frameon=False)
    else:
        axis.plot(states[:, :6])
        _set_labels(axis, "step", "state")
    return encode_png(figure)


def plot_inputs(rows: Mapping[str, Sequence[Array]]) -> bytes:
    """Plot one row per name, of images ``(H, W, 3)`` or point clouds ``(N, 3)``."""
    column_count = max(map(len, rows.values()))
    figure = Figure(figsize=(1.7 * column_count, 1.8 * len(rows)), layout="constrained")
    for subfigure, (name, row) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True):
        subfigure.suptitle(name, x=0.01, ha="left", fontsize=10, parse_math=False)
        for index, array in enumerate(row, start=1):
            axis: Any = subfigure.add_subplot(1, column_count, index, projection="3d" if array.ndim == 2 else None)
            if array.ndim == 2:
                axis.scatter(*array.T, c=array[:, 2], s=1.5, depthshade=False)
                axis.set_box_aspect(np.ptp(array, axis=0) + 1e-3, zoom=1.3)
            else:
                axis.imshow(array, interpolation="nearest")
            axis.set_axis_off()
    return encode_png(figure)


def plot_tracks(rows: Mapping[str, tuple[Array, Array]]) -> bytes:
    """Plot one row per name: images ``(N, H, W, 3)`` overlaid with tracks ``(N, P, T, 2)``, as x and y in [-1, 1]."""
    column_count = max(len(images) for images, _ in rows.values())
    figure, axes = _create_grid(len(rows), column_count, 2.2 * column_count, 2.4 * len(rows))
    for panels, (name, (images, tracks)) in zip(axes, rows.items(), strict=True):
        panels[0].set_title(name, loc="left", fontsize=10)
        for panel, image, image_tracks in zip(panels, images, tracks, strict=True):
            panel.imshow(image, extent=(-1, 1, 1, -1), aspect=image.shape[0] / image.shape[1])
            moving_tracks = image_tracks[np.ptp(image_tracks, axis=1).max(1) > 0.01]
            panel.plot(*moving_tracks.T, color="#22d3ee", linewidth=1.2)
            panel.plot(*moving_tracks[:, -1].T, ".", color="#22d3ee", markersize=3)
            panel.set(xlim=(-1, 1), ylim=(1, -1))
            panel.set_axis_off()
    return encode_png(figure)
