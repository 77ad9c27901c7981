"""The report's charts, as SVG."""

import io
from itertools import pairwise, zip_longest

import numpy as np
from matplotlib.figure import Figure

from speculator.drafters.model_card import printable
from speculator.evaluation.stored_figures import TITLES, Evaluation, Metrics


def _svg(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        handles, labels = axes.get_legend_handles_labels()
        if handles:
            # Names come from users, and matplotlib would read $...$ as a formula.
            labels = [printable(label).replace("$", r"\$") for label in labels]
            axes.legend(handles, labels, frameon=False, fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def training_chart(runs: dict[str, list[Metrics]]) -> bytes:
    """One run by depth, or several at their first depth."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    loss, accuracy, acceptance, rate = figure.subplots(2, 2).flat
    for number, (name, lines) in enumerate(runs.items()):
        steps = [line.step for line in lines]
        for axes, key in (loss, "loss_by_depth"), (accuracy, "accuracy_by_depth"):
            depths = np.array([*zip_longest(*(getattr(line, key) for line in lines), fillvalue=np.nan)])
            for depth, values in enumerate(depths if len(runs) == 1 else depths[:1]):
                axes.plot(steps, values, label=f"draft token {depth + 1}" if len(runs) == 1 else name)
        validated = {line.step: length for line in lines if (length := line.validation_acceptance_length)}
        acceptance.plot(list(validated), list(validated.values()), "o-")
        rate.plot(steps, [line.lr for line in lines])
        boundaries = [line.step for line, following in pairwise(lines) if line.stage < following.stage]
        for boundary in boundaries:  # an extension has its own
            for axes in figure.axes:
                label = "stage 2 begins" if axes is rate and not number and boundary == boundaries[0] else None
                axes.axvline(boundary, color="grey", linestyle=":", label=label)
    best = max((line.validation_acceptance_length or 1 for lines in runs.values() for line in lines), default=1)
    acceptance.set_ylim(1, 1.05 * best if best > 1 else 2)  # no drafter gives 1
    titles = "Loss", "Accuracy on the training text", "Acceptance length on held-out text", "Learning rate"
    for axes, title in zip(figure.axes, titles):
        axes.set_title(title, loc="left")
        axes.set_xlabel("step")
    return _svg(figure)


def updates_chart(lengths: dict[int, dict[str, float | None]]) -> bytes:
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots()
    for name in next(iter(lengths.values())):
        known = {number: length for number, own in lengths.items() if (length := own[name])}
        axes.plot(list(known), list(known.values()), "o-", label=name)
    axes.set(xlabel="update", ylim=(1, None))
    axes.locator_params(axis="x", integer=True)
    axes.set_title("Acceptance length on new held-out conversations", loc="left")
    return _svg(figure)


def category_chart(result: Evaluation) -> bytes:
    rows = {**result.categories, "all": result}
    figure = Figure(figsize=(10, 1.4 + 0.5 * len(rows)), layout="constrained")
    acceptance, speed = figure.subplots(1, 2, sharey=True)
    places = np.arange(len(rows))
    for offset, key in (-0.27, "chain_acceptance_length"), (0, "acceptance_length"), (0.27, "lookup_acceptance_length"):
        gains = [getattr(row, key) - 1 for row in rows.values()]
        acceptance.barh(places + offset, gains, 0.27, left=1, label=TITLES[key])
    bars = speed.barh(places, [(row.speedup or 1) - 1 for row in rows.values()], 0.6, left=1)
    speed.bar_label(bars, [f"{row.speedup:.2f}×" if row.speedup else "not timed" for row in rows.values()], padding=3)
    acceptance.set_yticks(places, [printable(name) for name in rows], parse_math=False)
    acceptance.invert_yaxis()
    acceptance.margins(x=0.45)
    acceptance.set_title("Tokens per forward pass", loc="left")
    speed.margins(x=0.15)
    speed.set_title("Our decoder's speed-up over plain decoding", loc="left")
    return _svg(figure)
