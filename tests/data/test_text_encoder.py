import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.projects import findings_of, prepared, refusal
from workbench.data import stats, text_file

END = 256


def stream(dataset):
    return np.concatenate([example.input_ids for example in dataset.train]).tolist()


def test_documents_are_joined_with_eos_and_the_short_last_block_is_kept(tmp_path):
    rows = [{"text": text} for text in ("abc", "", "defgh", "abc")]
    dataset = prepared(tmp_path, rows, objective="pretrain", block_size=4)
    blocks = [[*b"abc", END], [*b"defg"], [*b"h", END, *b"ab"], [*b"c", END]]
    assert [example.input_ids.tolist() for example in dataset.train] == blocks
    assert [example.labels.tolist() for example in dataset.train] == [[-100, *block[1:]] for block in blocks]
    assert [example.line for example in dataset.train] == [1, 3, 3, 4]
    assert "1 of 4 rows was dropped" in findings_of(dataset) and stats.duplicates(dataset) == 1


def test_a_last_block_of_eos_alone_is_no_example(tmp_path):
    dataset = prepared(tmp_path, [{"text": "abcd"}], objective="pretrain", block_size=4)
    assert len(dataset.train) == 1 and "EOS alone" in findings_of(dataset)


def test_a_text_file_is_one_document_whose_blocks_know_their_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("one\r\ntwo\r\n\r\nthree\r\n".encode("utf-8-sig"))
    dataset = prepared(tmp_path, train="a.txt", objective="pretrain", block_size=5)
    assert stream(dataset) == [*b"one\ntwo\n\nthree\n"]
    assert [example.line for example in dataset.train] == [1, 2, 4] and stats.totals(dataset)["rows"] == 1


def in_passages(root, text, model):
    (root / "a.txt").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_file, "PASSAGE_CHARACTERS", 41)
        patch.setattr(text_file, "CONTEXT_CHARACTERS", 25)
        from_file = stream(prepared(root, train="a.txt", objective="pretrain", model=model))
        from_row = prepared(root, [{"text": text}], objective="pretrain", model=model)
    assert stream(from_row) == from_file and stats.totals(from_row)["rows"] == 1
    return from_file


@pytest.mark.parametrize("style", ["chatml", "mistral"])
@settings(max_examples=10)
@given(
    st.lists(
        st.sampled_from(["the ", "assistant ", "x\n\n", "  y", "答🙂", "12\n"]), min_size=60, max_size=150
    )
)
def test_a_long_file_gets_the_tokens_of_the_whole_text(tmp_path_factory, styles, style, words):
    model, tokenizer = styles[style]
    text = "".join(words)
    assert in_passages(tmp_path_factory.mktemp("p"), text, model) == [
        *tokenizer.encode(text),
        tokenizer.eos_token_id,
    ]


def test_no_character_is_lost_in_a_run_longer_than_the_context(tmp_path, styles):
    model, tokenizer = styles["chatml"]
    text = "x" + "a" * 700
    assert tokenizer.decode(in_passages(tmp_path, text, model)) == text + "</s>"


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("\n")
    assert "no example is left" in refusal(prepared, tmp_path, train="a.txt", objective="pretrain")
