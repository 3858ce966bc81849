"""The files of one DeepSpeed checkpoint: which layout they are in, and which are missing.

    stage  model files                                   optimizer files
    0      mp_rank_00_model_states.pt                    none: the model file holds the optimizer
    1, 2   mp_rank_00_model_states.pt                    zero_pp_rank_R_mp_rank_00_optim_states.pt
    3      zero_pp_rank_R_mp_rank_00_model_states.pt     zero_pp_rank_R_mp_rank_00_optim_states.pt

R is the data parallel rank, and `mp_rank` the tensor parallel one. In bf16, the names of the optimizer files
begin with `bf16_`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from workbench.errors import WorkbenchError
from workbench.tensors.checkpoint import Checkpoint, past_limit
from workbench.tensors.sources import File, MalformedError, damaged
from workbench.tensors.torch_file import CONTENT_ERRORS, load_archive

MAX_RANKS = 65_536

_SHARD = re.compile(
    r"(?P<prefix>bf16_)?zero_pp_rank_(?P<rank>[0-9]+)_?mp_rank_00_(?P<kind>model|optim)_states\.pt"
)
# The layouts that wb does not read, each by a pattern for the start of a file name that gives it away.
_REFUSED_LAYOUTS = {
    r"(layer_\d+_)?expert_\d+_mp_rank|expp_rank_": "expert parallel (MoE)",
    r"layer_\d+-model": "pipeline parallel",
    r".*mp_rank_0*[1-9]": "tensor parallel",
}


def unsupported_layout(folder: Path, layout: str) -> WorkbenchError:
    """Make the error for a DeepSpeed checkpoint in a layout that wb does not read."""
    fix = "Merge it into one model first, or inspect its files one at a time."
    return WorkbenchError(f"its layout is {layout}, which wb does not read", where=folder, fix=fix)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Report `path` as damaged if the block does not find the keys, types or sizes that it expects.

    Code in the block can then use a file's content as if it were sound.
    """
    try:
        yield
    except CONTENT_ERRORS as error:
        if isinstance(error, MalformedError):
            cause = str(error)
        elif isinstance(error, KeyError):
            cause = f"it lacks {error}"
        else:
            cause = "unexpected content"
        raise damaged(path, f"not laid out as DeepSpeed writes it: {cause[:200]}") from None


def _leftover_shard(path: Path) -> WorkbenchError:
    fix = "Two saves went to this folder. Move the older one's files away."
    return WorkbenchError("a shard of another checkpoint", where=path, fix=fix)


class ZeroFiles:
    """The files in a DeepSpeed checkpoint's folder. It adds to `checkpoint.missing` and `.checksums`."""

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self.checkpoint = checkpoint
        self.folder = folder
        self.stored_bytes = 0
        """The size of the files that have been loaded."""
        self._shards: dict[str, dict[int, Path]] = {"model": {}, "optim": {}}
        self._optimizer_prefix = ""

        names = sorted(name for name in os.listdir(folder) if name.endswith("_states.pt"))
        for pattern, layout in _REFUSED_LAYOUTS.items():
            if any(re.match(pattern, name) for name in names):
                raise unsupported_layout(folder, layout)
        for name in names:
            match = _SHARD.fullmatch(name)
            if match is None:
                continue
            by_rank = self._shards[match["kind"]]
            rank = int(match["rank"])
            if rank in by_rank:
                raise _leftover_shard(folder / name)
            by_rank[rank] = folder / name
            if match["prefix"]:
                self._optimizer_prefix = match["prefix"]

    @property
    def is_stage_3(self) -> bool:
        """Whether ranks have model files of their own, as they do only under ZeRO-3."""
        return bool(self._shards["model"])

    def load(self, path: Path) -> Any:
        """Return the content of one of the files, without reading its tensors' values."""
        file = File(path)
        archive = load_archive(file)
        self.stored_bytes += file.size
        self.checkpoint.checksums += archive.checksums
        return archive.content

    def first_model_file(self) -> Path | None:
        """Return rank 0's model file, which alone says which weights are tied, or note it as missing."""
        common = self.folder / "mp_rank_00_model_states.pt"
        of_rank_0 = self.folder / "zero_pp_rank_0_mp_rank_00_model_states.pt"
        path = of_rank_0 if self.is_stage_3 else common
        if not path.exists() and self._shards["optim"] and not self.is_stage_3:
            # No model file is left, so only an optimizer file can tell which name to report.
            shard = next(iter(self._shards["optim"].values()))
            with reporting_damage(shard):
                if self.load(shard)["optimizer_state_dict"].get("zero_stage") == 3:
                    path = of_rank_0
        if path.exists():
            return path
        self.checkpoint.missing.append(path)
        return None

    def of_every_rank(self, kind: Literal["model", "optim"], ranks: Any) -> list[Path]:
        """List the model or optimizer files by rank. Those that are not there are noted as missing.

        `ranks` is the number of ranks that the first model file claims.
        """
        if type(ranks) is not int or ranks < 1:
            raise MalformedError("its number of ranks is not a positive whole number")
        if ranks > MAX_RANKS:
            raise past_limit(self.folder, f"{MAX_RANKS:,} ranks")
        by_rank = self._shards[kind]
        if max(by_rank, default=0) >= ranks:
            raise _leftover_shard(by_rank[max(by_rank)])
        prefix = self._optimizer_prefix if kind == "optim" else ""
        for rank in range(ranks):
            if rank not in by_rank:
                name = f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
                self.checkpoint.missing.append(self.folder / name)
        return [by_rank[rank] for rank in sorted(by_rank)]
