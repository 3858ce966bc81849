"""The colours of every view: for a dark background, for a light one, and for a command's plain output.

The hues follow Okabe and Ito's set, which colour-blind people can tell apart.
"""

import math
from dataclasses import dataclass
from functools import cache

from rich.color import Color, blend_rgb

# Each colour is lighter than the one before it, so the order shows with any colour vision. All are among the
# 256 colours that tmux and SSH often limit a terminal to.
_HEAT_RAMP = (
    "#00005f", "#000087", "#0000af", "#005f87", "#005faf", "#0087af", "#00afaf",
    "#5fafaf", "#5fd7af", "#87d787", "#afd787", "#d7d787", "#ffff5f",
)  # fmt: skip
HEAT_LEVELS = 24
# These two show on a dark background and on a light one.
_VIOLET = "#875fff"
_OLIVE = "#5f8700"


@cache
def mix(first: str, second: str, share: float) -> str:
    """Return the colour that lies `share` of the way from `first` to `second`."""
    return blend_rgb(Color.parse(first).get_truecolor(), Color.parse(second).get_truecolor(), share).hex


def heat(level: int) -> str:
    """Return a heat map's colour for a level from 0 to `HEAT_LEVELS` - 1."""
    index, share = divmod(level / HEAT_LEVELS * (len(_HEAT_RAMP) - 1), 1)
    return mix(_HEAT_RAMP[int(index)], _HEAT_RAMP[int(index) + 1], share)


@dataclass(frozen=True)
class Palette:
    """A Rich style for each purpose. An empty one leaves the terminal's own."""

    background: str
    surface: str
    """The background of bars and dialogs."""
    selected: str
    """The background of the row under a cursor."""
    line: str
    """Borders and axes."""
    muted: str
    """Text of less importance."""
    text: str
    blue: str
    orange: str
    green: str
    purple: str
    yellow: str
    bad: str
    """Errors, and values that are not finite."""

    def series(self, index: int) -> str:
        """Return the colour of the run, GPU or node at this position among several."""
        colours = [self.blue, self.orange, self.green, self.purple, self.yellow, self.text]
        if self.background:  # a sweep often has eight trials or more
            colours += [self.bad, _VIOLET, _OLIVE, self.muted]
        return colours[index % len(colours)]

    def of_metric(self, name: str) -> str:
        """Return the colour that a metric has wherever one run is shown."""
        if name.startswith("eval_"):
            return self.orange
        colours = {
            "lr": self.purple,
            "kl": self.purple,
            "grad_norm": self.green,
            "accuracy": self.green,
            "loss_scale": self.yellow,
        }
        return colours.get(name, self.blue)

    def of_value(self, value: float | None, colour: str) -> str:
        """Return `colour`, or the colour of errors if the value is not finite."""
        return colour if value is None or math.isfinite(value) else self.bad

    def of_status(self, status: str) -> str:
        """Return the colour of a run's status."""
        if status in ("failed", "lost", "stalled"):
            return self.bad
        colours = {"finished": self.green, "running": self.blue, "starting": self.blue}
        return colours.get(status, self.orange)

    def faded(self, colour: str) -> str:
        """Return a fainter form of `colour`, for what belongs in the background."""
        return mix(colour, self.background, 0.5) if self.background else f"dim {colour}"


DARK = Palette(
    background="#121214",
    surface="#1e1e22",
    selected="#34343c",
    line="#44444c",
    muted="#94949c",
    text="#e2e2e6",
    blue="#56b4e9",
    orange="#e69f00",
    green="#1fbf92",
    purple="#dc8fba",
    yellow="#f0e442",
    bad="#ff6e3a",
)
LIGHT = Palette(
    background="#fafafa",
    surface="#ececec",
    selected="#d8d8d8",
    line="#bcbcbc",
    muted="#66666c",
    text="#1e1e22",
    blue="#0072b2",
    orange="#9e5e00",
    green="#007a59",
    purple="#a4467c",
    yellow="#7a7000",
    bad="#c43500",
)
TERMINAL = Palette(
    background="",
    surface="",
    selected="",
    line="dim",
    muted="dim",
    text="",
    blue="cyan",
    orange="yellow",
    green="green",
    purple="magenta",
    yellow="yellow",
    bad="red",
)
"""The terminal's own colours, for a command's output, whose background is not known."""
