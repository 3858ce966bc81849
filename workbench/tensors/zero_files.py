"""The files of one DeepSpeed checkpoint: which layout they are in, and which are missing."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.tensors.checkpoint import Checkpoint, past_limit
from workbench.tensors.sources import File, damaged
from workbench.tensors.torch_file import MALFORMED, load_archive

MAX_RANKS = 65_536

_SHARD = re.compile(r"(bf16_)?zero_pp_rank_([0-9]+)_?mp_rank_00_(model|optim)_states\.pt")
_REFUSED_NAMES = {
    r"(layer_\d+_)?expert_\d+_mp_rank|expp_rank_": "expert parallel (MoE)",
    r"layer_\d+-model": "pipeline parallel",
    r".*mp_rank_0*[1-9]": "tensor parallel",
}


def refuse_layout(folder: Path, layout: str) -> WorkbenchError:
    fix = "Merge it into one model first, or inspect its files one at a time."
    return WorkbenchError(f"its layout is {layout}, which wb does not read", where=folder, fix=fix)


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Whatever in the block does not find the keys, types or sizes that it expects blames `path`."""
    try:
        yield
    except MALFORMED as error:
        cause = {ValueError: str(error), KeyError: f"it lacks {error}"}.get(type(error), "unexpected content")
        raise damaged(path, f"not laid out as DeepSpeed writes it: {cause[:200]}") from None


class ZeroFiles:
    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self.checkpoint, self.folder = checkpoint, folder
        self.stored_bytes = 0
        names = sorted(name for name in os.listdir(folder) if name.endswith("_states.pt"))
        for pattern, layout in _REFUSED_NAMES.items():
            if any(re.match(pattern, name) for name in names):
                raise refuse_layout(folder, layout)
        self.shards: dict[str, dict[int, Path]] = {"model": {}, "optim": {}}
        self.prefix = ""
        for match in filter(None, map(_SHARD.fullmatch, names)):
            self.prefix = match[1] or self.prefix
            if self.shards[match[3]].setdefault(int(match[2]), folder / match[0]).name != match[0]:
                raise self._leftover(folder / match[0])
        self.is_stage_3 = bool(self.shards["model"])

    def _leftover(self, path: Path) -> WorkbenchError:
        fix = "Two saves went to this folder. Move the older one's files away."
        return WorkbenchError("a shard of another checkpoint", where=path, fix=fix)

    def load(self, path: Path) -> Any:
        file = File(path)
        archive = load_archive(file)
        self.stored_bytes += file.size
        self.checkpoint.checksums += archive.checksums
        return archive.content

    def first_model_file(self) -> Path | None:
        """Only rank 0's says which weights are tied."""
        path = self.folder / f"{'zero_pp_rank_0_' * self.is_stage_3}mp_rank_00_model_states.pt"
        if not path.exists() and self.shards["optim"] and not self.is_stage_3:
            shard = next(iter(self.shards["optim"].values()))
            with understanding(shard):
                if self.load(shard)["optimizer_state_dict"].get("zero_stage") == 3:
                    path = path.with_name(f"zero_pp_rank_0_{path.name}")
        if path.exists():
            return path
        self.checkpoint.missing.append(path)
        return None

    def of_every_rank(self, kind: str, ranks: Any) -> list[Path]:
        """Those that are not there are noted as missing, and left out."""
        if type(ranks) is not int or ranks < 1:
            raise ValueError("its number of ranks is not a positive whole number")
        if ranks > MAX_RANKS:
            raise past_limit(self.folder, f"{MAX_RANKS:,} ranks")
        found, prefix = self.shards[kind], self.prefix * (kind == "optim")
        if max(found, default=0) >= ranks:
            raise self._leftover(found[max(found)])
        absent = [rank for rank in range(ranks) if rank not in found]
        self.checkpoint.missing += [
            self.folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in absent
        ]
        return [found[rank] for rank in sorted(found)]
