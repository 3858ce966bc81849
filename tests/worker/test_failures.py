from pathlib import Path

import pytest
import torch

from workbench.runs.layout import Attempt
from workbench.worker.process.failure import describe


def test_running_out_of_memory_names_the_setting(tmp_path):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert "train.micro_batch_size" in describe(caught.value, 0, Attempt(tmp_path)).fix


@pytest.mark.parametrize("write", [torch.save, lambda value, path: Path(path).write_bytes(bytes(10**5))])
def test_a_full_disk_is_named_however_the_library_words_it(tmp_path, write):
    with pytest.raises((RuntimeError, OSError)) as caught:
        write(torch.zeros(10**5), "/dev/full")
    assert "the disk is full" in describe(caught.value, 0, Attempt(tmp_path)).error
