"""The figures that gptlab aims at, each beside what was measured."""

from dataclasses import dataclass


@dataclass
class Target:
    work: str
    peer: str
    ratio: float
    """The peer's time over gptlab's."""
    min_ratio: float
    loss: float | None = None
    max_loss: float | None = None

    @property
    def met(self) -> bool:
        return self.ratio >= self.min_ratio and not (self.max_loss and self.loss > self.max_loss)


def show_targets(targets: list[Target]) -> None:
    print(f"\n{'work':<34}{'peer':<26}{'sooner':>8}{'target':>8}{'loss':>8}{'target':>8}")
    for target in targets:
        losses = f"{target.loss:8.4f}{target.max_loss:8.2f}" if target.max_loss else " " * 16
        print(
            f"{target.work:<34}{target.peer:<26}{target.ratio:7.2f}x{target.min_ratio:7g}x"
            f"{losses}  {'met' if target.met else 'MISSED'}"
        )
