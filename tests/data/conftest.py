import pytest

from tests.data.model_folders import STYLES, reference_tokenizer, write_style


@pytest.fixture(scope="session")
def styles(tmp_path_factory):
    """For each style of template, a model folder and its tokenizer as transformers loads it."""
    root = tmp_path_factory.mktemp("models")
    folders = {style: write_style(root / style, style) for style in STYLES}
    return {style: (folder, reference_tokenizer(folder)) for style, folder in folders.items()}
