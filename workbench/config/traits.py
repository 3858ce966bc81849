"""Traits: facts that a setting declares on its own field, as in `model: Annotated[Name, PATH]`.

A trait on a section holds for every key in it. `schema.keys_with` lists the keys that have a trait.
"""

from enum import Enum, auto


class Trait(Enum):
    """A fact about a setting that code outside the schema acts on."""

    PATH = auto()
    """It can be a path: relative to the project in wb.yaml, and to the current folder on a command line."""
    SHAPES_TOKENS = auto()
    """It changes how a data file is tokenized, so it is part of the token cache's key."""
    KEEPS_TOKENS = auto()
    """It only picks or orders examples. Every key of `data` declares either this or SHAPES_TOKENS."""
    MAY_CHANGE_ON_RESUME = auto()
    """A run may resume with another value. A change to any other key is refused."""
    MAY_CHANGE_IN_FORK = auto()
    """It may also change when a run is continued under a new name."""


PATH = Trait.PATH
SHAPES_TOKENS = Trait.SHAPES_TOKENS
KEEPS_TOKENS = Trait.KEEPS_TOKENS
MAY_CHANGE_ON_RESUME = Trait.MAY_CHANGE_ON_RESUME
MAY_CHANGE_IN_FORK = Trait.MAY_CHANGE_IN_FORK
