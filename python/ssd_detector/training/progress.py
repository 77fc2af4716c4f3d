"""Progress on stderr: a bar with the time left on a terminal, and a line per epoch anywhere."""

from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ssd_detector.training.run_folder import Row


class TrainingProgress(Progress):
    def __init__(self, steps: range, epochs: int, *, silent: bool) -> None:
        console = Console(stderr=True, quiet=silent, markup=False, highlight=False, emoji=False, soft_wrap=True)
        super().__init__(
            *(TextColumn("training"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left")),
            console=console,
            disable=silent or not console.is_terminal,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,  # long enough to take in validation and saving
            redirect_stdout=False,
        )
        self.epochs = epochs
        self.task = self.add_task("training", total=steps.stop, completed=steps.start)

    def step_done(self) -> None:
        self.advance(self.task)

    def epoch_done(self, row: Row) -> None:
        line = f"epoch {row['epoch']:>{len(str(self.epochs))}}/{self.epochs}"
        line += f"  loss {row['classification_loss']:.3f} + {row['localization_loss']:.3f}"
        if "ap" in row:
            line += f"  AP50 {row['ap50']:.3f}  AP {row['ap']:.3f}"
        if self.disable and (left := self.tasks[0].time_remaining):
            line += f"  {timedelta(seconds=left)} left"
        self.console.print(line)
