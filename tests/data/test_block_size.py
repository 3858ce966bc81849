import pytest

from tests.data.model_folders import write_model
from tests.data.projects import findings_of, numbered, prepared
from workbench.data.block_size import choose_block_size


@pytest.mark.parametrize(
    ("given", "tokenizer", "positions", "size", "level", "winner"),
    [
        (None, 512, 2048, 512, "note", "model_max_length"),
        (None, 1024, 2048, 1024, "note", "model_max_length"),
        (None, 8192, 8192, 1024, "note", "default cap"),
        (None, 512, 128, 128, "note", "positions"),
        (None, 1e30, None, 1024, "note", "no limit"),
        (2048, 8192, 8192, 2048, "note", "as set"),
        (2048, 512, 8192, 512, "warning", "model_max_length"),
        (2048, 1e30, 1500, 1500, "warning", "positions"),
    ],
)
def test_the_lowest_limit_wins_and_is_named(given, tokenizer, positions, size, level, winner):
    found = choose_block_size(given, tokenizer, positions)
    assert found[:2] == (size, level) and winner in found[2]


def test_limits_come_from_the_models_files(tmp_path):
    model = write_model(tmp_path / "a", model_max_length=512)
    assert prepared(tmp_path, numbered(1), model=model).manifest["block_size"] == 512
    model = write_model(tmp_path / "b")
    (tmp_path / "b/config.json").write_text('{"model_type": "gpt2", "n_positions": 96}')
    assert "warning: data.block_size: block size lowered from 200 to 96" in findings_of(
        prepared(tmp_path, model=model, block_size=200)
    )
