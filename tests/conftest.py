import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
os.environ.pop("COLUMNS", None)  # readline sets it for xdist's workers, and piped output would be cut to it


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    # Models stay where they are; only wb's own cache moves.
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_make_parametrize_id(val, argname):
    # A file's content is no name: it is long, and gzip's holds the time, on which xdist's workers differ.
    is_content = isinstance(val, bytes) or (isinstance(val, str) and len(val) > 80)
    return argname if is_content else None
