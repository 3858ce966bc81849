"""Traits: facts that a setting declares on its own field, as in `model: Annotated[Name, PATH]`.

A trait on a section holds for every key in it. `schema.keys_with` lists the keys that have a trait.
"""

from enum import Enum, auto


class Trait(Enum):
    """A fact about a setting that code outside the schema acts on."""

    PATH = auto()
    """The value can be a path: from the project's folder in wb.yaml, and from the current one in a flag."""
    SHAPES_TOKENS = auto()
    """The setting changes how a data file is tokenized, so it is part of the token cache's key."""
    KEEPS_TOKENS = auto()
    """The setting only picks or orders examples. Every key of `data` has this trait or SHAPES_TOKENS."""
    MAY_CHANGE_ON_RESUME = auto()
    """A run may resume from a checkpoint with another value. `launch/resume/settings.py` has the rules."""
    MAY_CHANGE_IN_FORK = auto()
    """The value may not change on a resume, but may in a fork, which continues a run under a new name."""


PATH = Trait.PATH
SHAPES_TOKENS = Trait.SHAPES_TOKENS
KEEPS_TOKENS = Trait.KEEPS_TOKENS
MAY_CHANGE_ON_RESUME = Trait.MAY_CHANGE_ON_RESUME
MAY_CHANGE_IN_FORK = Trait.MAY_CHANGE_IN_FORK
