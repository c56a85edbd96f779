"""Progress bars for downloads and other long work."""

from collections.abc import Iterator
from contextlib import contextmanager

from gnusnode.inference.model.progress import Progress


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar on a terminal for the stage in progress; elsewhere, a line as each stage starts."""
    from rich import progress as rich
    from rich.console import Console

    console = Console(stderr=True, markup=False)
    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,  # a benchmark shares the CPU with its bar
        redirect_stdout=False,
    )
    running: dict[str, rich.TaskID] = {}

    def show(stage: str, done: int, total: int) -> None:
        if stage not in running:
            while running:
                bars.remove_task(running.popitem()[1])
            running[stage] = bars.add_task(stage, total=total, completed=done)
            if console.is_terminal:
                bars.start()
            else:
                console.print(stage, highlight=False, soft_wrap=True)
        bars.update(running[stage], completed=done)
        if done >= total and bars.live.is_started:
            bars.stop()  # the caller may go on for hours, and log

    try:
        yield show
    finally:
        if bars.live.is_started:
            bars.stop()
