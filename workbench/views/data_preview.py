"""Shows examples as the model sees them: decoded from their tokens, with the loss mask marked."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rich.text import Text
from tokenizers import Tokenizer

from workbench.data.dataset import IGNORED, Example
from workbench.views.text import literal

# Brackets go around the tokens in the loss mask, so that it shows without colour too.
OPEN = "⟦"
CLOSE = "⟧"
TRAINED_STYLE = "green"
CONTEXT_STYLE = "dim"
SPECIAL_TOKEN_STYLE = "bold reverse"


def preview(examples: Sequence[Example], tokenizer_file: Path) -> Iterator[Text]:
    """Yield the paragraphs of `wb data preview`: a legend, then each example under a heading."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    added_tokens = tokenizer.get_added_tokens_decoder().values()
    special_tokens = [token.content for token in added_tokens if token.special]
    yield Text.assemble(
        "The loss mask covers ",
        (f"{OPEN}these tokens{CLOSE}", TRAINED_STYLE),
        " and not ",
        ("these", CONTEXT_STYLE),
        ".",
    )
    for example in examples:
        sides = {f"row {example.row}": example}
        if example.is_good is not None:
            sides = {f"row {example.row} {'good' if example.is_good else 'bad'}": example}
        if example.rejected:
            sides = {f"row {example.row} chosen": example, f"row {example.row} rejected": example.rejected}
        for title, side in sides.items():
            trained = int((side.labels != IGNORED).sum())
            details = f"  {side.file}:{side.line}, {len(side.input_ids):,} tokens, {trained:,} with a loss"
            yield Text.assemble("\n", (title, "bold cyan"), literal(details, "cyan"))
            text = marked_text(side, tokenizer)
            if special_tokens:
                text.highlight_words(special_tokens, SPECIAL_TOKEN_STYLE)
            if side.cut:
                text.append(f"✂ cut here: {side.cut:,} more tokens", "bold yellow")
            yield text
        if example.reference is not None:
            yield Text.assemble(("reference: ", "cyan"), literal(example.reference))


def marked_text(example: Example, tokenizer: Tokenizer) -> Text:
    """Decode an example. Each run of trained tokens is bracketed and has `TRAINED_STYLE`."""
    text = Text()
    ids = example.input_ids.tolist()
    start = 0
    for is_trained, run in groupby((example.labels != IGNORED).tolist()):
        end = start + len(list(run))
        piece = _decode_range(tokenizer, ids, start, end)
        if is_trained:
            text.append_text(literal(OPEN + piece + CLOSE, TRAINED_STYLE))
        else:
            text.append_text(literal(piece, CONTEXT_STYLE))
        start = end
    return text


def _decode_range(tokenizer: Tokenizer, ids: list[int], start: int, end: int) -> str:
    """Decode `ids[start:end]` as it reads within the whole sequence."""
    # SentencePiece drops a space at the start of what it decodes, so the token before is decoded too.
    previous = ids[max(start - 1, 0) : start]
    prefix = tokenizer.decode(previous, skip_special_tokens=False)
    text = tokenizer.decode(previous + ids[start:end], skip_special_tokens=False)
    if not text.startswith(prefix):  # that token ends inside a character, which alone decodes as U+FFFD
        prefix = prefix.rstrip("\ufffd")
    return text[len(prefix) :]
