"""The pictures in a run folder."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.ticker import MaxNLocator
from PIL import Image

from ssd_detector.drawing.figures import figure_at
from ssd_detector.drawing.fonts import class_caption
from ssd_detector.drawing.sheets import contact_sheet, labelled_tile, save_picture
from ssd_detector.metrics import Scores
from ssd_detector.training.batches import Batch
from ssd_detector.training.run_folder import Row

_LEGEND_CLASSES = 10  # as many as there are colours


def plot_history(history: Sequence[Row], path: Path) -> None:
    """Losses by epoch, with the validation scores beside them if there are any."""
    panels = {"Training loss": {"classification_loss": "classification", "localization_loss": "localisation"}}
    if any("ap" in row for row in history):
        panels["Validation"] = {"ap50": "AP50", "ap": "AP"}
    with figure_at(path, 5 * len(panels), 3.8) as figure:
        for index, (title, columns) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), index)
            for column, label in columns.items():
                rows = [row for row in history if column in row]
                axes.plot([row["epoch"] for row in rows], [row[column] for row in rows], ".-", label=label)
            axes.set(title=title, xlabel="epoch", ylim=(0, 1.02 if "ap" in columns else None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            axes.legend()


def plot_precision_recall(scores: Scores, class_names: Sequence[str], epoch: int, path: Path) -> None:
    """A curve per class at IoU 0.5. Of many classes the weakest are named, and the rest are grey."""
    with figure_at(path, 7, 4.2) as figure:
        axes = figure.subplots()
        lines, labels = [], []
        for rank, (name, result) in enumerate(sorted(scores.classes.items(), key=lambda item: item[1].ap50)):
            recall, precision = [0, *result.curve.recall], [*result.curve.precision, 0]
            if rank < _LEGEND_CLASSES:
                lines += axes.step(recall, precision, where="post", zorder=3)
                labels.append(f"{result.ap50:.3f} {class_caption(name, class_names.index(name) + 1)}")
            else:
                axes.step(recall, precision, where="post", color="0.8", linewidth=0.8)
        title = f"Epoch {epoch}: AP50 {scores.ap50:.3f}"
        axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.01))
        axes.grid(alpha=0.3)
        figure.legend(lines, labels, loc="outside right upper")


def draw_batch(batch: Batch, class_names: Sequence[str], path: Path) -> None:
    """Up to 16 augmented examples with their boxes, as the network gets them."""
    tiles = [
        labelled_tile(
            Image.fromarray(image.permute(1, 2, 0).numpy()), boxes[labels > 0], labels[labels > 0], class_names
        )
        for image, boxes, labels in zip(*(part[:16].cpu() for part in batch[:3]), strict=True)
    ]
    save_picture(contact_sheet(tiles), path)
