"""Okabe and Ito's colours, which colour-blind people can tell apart, and darker ones for paper."""

import math
from dataclasses import dataclass
from functools import cache

from rich.color import Color, blend_rgb

# Lighter all the way, for any colour vision, and out of the 256 colours that tmux and SSH often leave.
_RAMP = (
    "#00005f", "#000087", "#0000af", "#005f87", "#005faf", "#0087af", "#00afaf",
    "#5fafaf", "#5fd7af", "#87d787", "#afd787", "#d7d787", "#ffff5f",
)  # fmt: skip
HEAT_LEVELS = 24


@cache
def mix(first: str, second: str, share: float) -> str:
    return blend_rgb(Color.parse(first).get_truecolor(), Color.parse(second).get_truecolor(), share).hex


def heat(level: int) -> str:
    index, share = divmod(level / HEAT_LEVELS * (len(_RAMP) - 1), 1)
    return mix(_RAMP[int(index)], _RAMP[int(index) + 1], share)


@dataclass(frozen=True)
class Palette:
    background: str
    surface: str
    selected: str
    line: str
    muted: str
    text: str
    blue: str
    orange: str
    green: str
    purple: str
    yellow: str
    bad: str

    def series(self, index: int) -> str:
        colours = self.blue, self.orange, self.green, self.purple, self.yellow, self.text
        return colours[index % len(colours)]

    def of_metric(self, name: str) -> str:
        if name.startswith("eval_"):
            return self.orange
        colours = {"lr": self.purple, "kl": self.purple, "grad_norm": self.green, "accuracy": self.green}
        return colours.get(name, self.yellow if name == "loss_scale" else self.blue)

    def of_value(self, value: float | None, colour: str) -> str:
        return colour if value is None or math.isfinite(value) else self.bad

    def of_status(self, status: str) -> str:
        colours = {"finished": self.green, "running": self.blue, "starting": self.blue}
        return colours.get(status, self.bad if status in ("failed", "lost", "stalled") else self.orange)

    def faded(self, colour: str) -> str:
        return mix(colour, self.background, 0.5) if self.background else f"dim {colour}"


DARK = Palette(
    "#121214", "#1e1e22", "#34343c", "#44444c", "#94949c", "#e2e2e6",
    "#56b4e9", "#e69f00", "#1fbf92", "#dc8fba", "#f0e442", "#ff6e3a",
)  # fmt: skip
LIGHT = Palette(
    "#fafafa", "#ececec", "#d8d8d8", "#bcbcbc", "#66666c", "#1e1e22",
    "#0072b2", "#9e5e00", "#007a59", "#a4467c", "#7a7000", "#c43500",
)  # fmt: skip
TERMINAL = Palette("", "", "", "dim", "dim", "", "cyan", "yellow", "green", "magenta", "yellow", "red")
"""For a command's output, whose background is not known."""
