"""Examples as the model sees them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rich.text import Text
from tokenizers import Tokenizer

from workbench.data.dataset import IGNORED, Example
from workbench.views.text import literal

OPEN, CLOSE = "⟦", "⟧"
TRAINED, GIVEN, SPECIAL = "green", "dim", "bold reverse"


def preview(examples: Sequence[Example], tokenizer_file: Path) -> Iterator[Text]:
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    added = tokenizer.get_added_tokens_decoder().values()
    special = [token.content for token in added if token.special]
    yield Text.assemble(
        "The loss falls on ", (f"{OPEN}these tokens{CLOSE}", TRAINED), " and not on ", ("these", GIVEN), "."
    )
    for example in examples:
        sides = {" chosen": example, " rejected": example.rejected} if example.rejected else {"": example}
        for name, side in sides.items():
            trained = int((side.labels != IGNORED).sum())
            about = f"  {side.file}:{side.line}, {len(side.input_ids):,} tokens, {trained:,} with a loss"
            yield Text.assemble("\n", (f"row {side.row}{name}", "bold cyan"), literal(about, "cyan"))
            text = marked_text(side, tokenizer)
            if special:
                text.highlight_words(special, SPECIAL)
            if side.cut:
                text.append(f"✂ cut here: {side.cut:,} more tokens", "bold yellow")
            yield text
        if example.reference is not None:
            yield Text.assemble(("reference: ", "cyan"), literal(example.reference))


def marked_text(example: Example, tokenizer: Tokenizer) -> Text:
    text, ids, start = Text(), example.input_ids.tolist(), 0
    for is_trained, run in groupby((example.labels != IGNORED).tolist()):
        end = start + len(list(run))
        # SentencePiece drops a space at the start of what it decodes, so the token before is decoded too.
        context = ids[max(start - 1, 0) : start]
        before = tokenizer.decode(context, skip_special_tokens=False)
        both = tokenizer.decode(context + ids[start:end], skip_special_tokens=False)
        piece = both[len(before) :] if both.startswith(before) else both[len(before.rstrip("\ufffd")) :]
        text.append_text(literal(OPEN + piece + CLOSE, TRAINED) if is_trained else literal(piece, GIVEN))
        start = end
    return text
