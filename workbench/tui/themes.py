"""Turn the dark and the light palette into Textual themes, which give dashboard.tcss its colours."""

import os
from typing import Any

from textual.app import App
from textual.theme import Theme

from workbench.views import palette

DARK = "wb-dark"
LIGHT = "wb-light"
PALETTES = {DARK: palette.DARK, LIGHT: palette.LIGHT}


def _theme(name: str, colours: palette.Palette) -> Theme:
    return Theme(
        name,
        primary=colours.blue,
        accent=colours.orange,
        warning=colours.orange,
        error=colours.bad,
        success=colours.green,
        foreground=colours.text,
        background=colours.background,
        surface=colours.surface,
        panel=colours.selected,
        dark=name == DARK,
        variables={
            "line": colours.line,
            "muted": colours.muted,
            "scrollbar": colours.line,
            "scrollbar-background": colours.background,
        },
    )


def install(app: App[Any]) -> None:
    """Register both themes, and start with the dark one unless WB_THEME is `light`."""
    for name, colours in PALETTES.items():
        app.register_theme(_theme(name, colours))
    app.theme = LIGHT if os.environ.get("WB_THEME", "").lower() == "light" else DARK
