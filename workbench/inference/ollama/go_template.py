"""Writes layouts in the language of Ollama's templates, which is Go's text/template.

All text is written as escaped strings, so that none can be taken for an action or end the Modelfile's quotes.
"""

from collections.abc import Sequence

from workbench.inference.ollama.layout import SYSTEM, WHITESPACE, Layout, Trim

Lines = list[str]
"""Actions, each of which drops the white space before it, so that they can be indented."""
Branch = tuple[str, Lines]
"""A condition, and what is done if it is the first that holds."""

AS_TYPED = "{{ .Prompt }}"
"""The template that adds nothing to a prompt."""
_SHORT_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "\\": r"\\", '"': r"\x22"}
_NAMES = {WHITESPACE: "spaces", "\n": "newlines"}


def string(text: str) -> str:
    """Return a Go string literal. It has no quote inside, and only characters that a Modelfile keeps."""

    def escape(character: str) -> str:
        if character in _SHORT_ESCAPES:
            return _SHORT_ESCAPES[character]
        if character.isprintable():
            return character
        code = ord(character)
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return '"' + "".join(map(escape, text)) + '"'


def _action(code: str) -> str:
    return "{{- " + code + " }}"


def _indented(lines: Lines) -> Lines:
    return ["  " + line for line in lines]


def _block(opening: str, lines: Lines) -> Lines:
    return [_action(opening), *_indented(lines), _action("end")]


def _choice(branches: Sequence[Branch], otherwise: Lines) -> Lines:
    """Write an if-else chain. A last branch that does what `otherwise` does is left out."""
    if not branches:
        return otherwise
    if branches[-1][1] == otherwise:
        return _choice(branches[:-1], otherwise)
    lines = []
    for index, (condition, body) in enumerate(branches):
        lines += [_action(f"else if {condition}" if index else f"if {condition}"), *_indented(body)]
    return [*lines, _action("else"), *_indented(otherwise), _action("end")]


def _trim_name(trim: Trim) -> str:
    ends = (("leading", trim.start), ("trailing", trim.end))
    return string("without " + " and ".join(f"{end} {_NAMES[removed]}" for end, removed in ends if removed))


def _removal(characters: str, part: str, rest: str) -> Lines:
    """Shorten `$text` to `rest` for as long as `part`, of `$size` bytes, is one of the characters."""
    if not characters:
        return []
    is_removed = f"and (ge (len $text) $size) (eq ({part}) {' '.join(map(string, characters))})"
    one_character = _block("range $size := 4", _block(f"if {is_removed}", [_action(f"$text = {rest}")]))
    is_done = _block("if eq (len $text) $length", [_action("break")])
    return _block("range len $text", [_action("$length := len $text"), *one_character, *is_done])


def _define_trim(trim: Trim) -> Lines:
    """Ollama's templates can neither trim nor subtract, but they can slice bytes and take a length."""
    length_less_size = "(len (slice $text $size))"
    body = [
        _action("$text := ."),
        *_removal(trim.start, "slice $text 0 $size", "slice $text $size"),
        *_removal(trim.end, f"slice $text {length_less_size}", f"slice $text 0 {length_less_size}"),
        _action("$text"),
    ]
    return _block(f"define {_trim_name(trim)}", body)


def _content(value: str, trim: Trim) -> str:
    return _action(value if trim == Trim() else f"template {_trim_name(trim)} {value}")


def _text(text: str, layout: Layout) -> Lines:
    lines = []
    for index, piece in enumerate(text.split(SYSTEM)):
        if index:
            lines.append(_content("$.System", layout.trims["system"]))
        if piece:
            lines.append(_action(string(piece)))
    return lines


def _messages(layout: Layout) -> Lines:
    """Write every message. A conversation that ends with the assistant's is continued, as Ollama's own do."""

    def text(text: str) -> Lines:
        return _text(text, layout)

    first = _choice([("$isLast", text(layout.before_only_question))], text(layout.before_first_question))
    later = _choice([("$isLast", text(layout.before_last_question))], text(layout.before_question))
    question = [
        *_choice([("$isFirst", first)], later),
        _content(".Content", layout.trims["user"]),
        *_block("if $isLast", text(layout.closing)),
    ]
    answer = [*text(layout.before_answer), _content(".Content", layout.trims["assistant"])]
    turn = [
        _action("$isLast := eq (len (slice $.Messages $index)) 1"),
        *_choice([('eq .Role "assistant"', answer)], question),
        _action("$isFirst = false"),
    ]
    every_turn = _block("range $index, $message := .Messages", _block('if ne .Role "system"', turn))
    return [_action("$isFirst := true"), *every_turn]


def go_template(special: Sequence[tuple[str, Layout]], usual: Layout) -> str:
    """Write the template that uses the first `special` layout whose condition holds, or else `usual`."""
    layouts = [*(layout for _, layout in special), usual]
    trims = dict.fromkeys(trim for layout in layouts for trim in layout.trims.values() if trim != Trim())
    lines = _choice([(condition, _messages(layout)) for condition, layout in special], _messages(usual))
    return "\n".join([*lines, *(line for trim in trims for line in _define_trim(trim))])
