"""`wb chat`: talks to a model, from the keyboard, a pipe or --prompt."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from workbench.commands.common.group import command_app
from workbench.commands.common.options import AnyModel, Dtype, Json, Set, Step, overrides, require_utf8
from workbench.commands.common.output import err, print_error, print_findings, print_json
from workbench.commands.common.progress import working
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.stored_model import find_stored_model
from workbench.views.text import printable

app = command_app()

_CUT_SHORT = {
    "length": "cut short by --max-new-tokens",
    "context": "cut short by the end of the model's context",
}


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        text = line.decode("utf-8-sig", "surrogateescape")
        yield require_utf8(text, f"line {number} of stdin").rstrip("\r\n")


def _typed_lines() -> Iterator[str]:
    if sys.stdout.isatty():
        import readline  # noqa: F401 (it gives `input` editing and history)

    err.print("Ctrl-C ends a reply, /new forgets the conversation, and Ctrl-D leaves.", style="dim")
    try:
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # keep the marker out of the redirected output
                err.print("> ", end="")
                yield input()
    except EOFError:
        err.print()
    except KeyboardInterrupt:
        err.print()
        raise


def _obeying_commands(lines: Iterable[str], forget: Callable[[], None]) -> Iterator[str]:
    """Yield the lines that are the user's turns. /new calls `forget`, and /exit or /quit ends them."""
    for line in lines:
        stripped = line.strip()
        if stripped in ("/exit", "/quit"):
            return
        if stripped == "/new":
            forget()
        elif stripped:
            yield line


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)


@app.command()
def chat(
    model: AnyModel,
    prompt: Annotated[
        str | None,
        Option("--prompt", metavar="TEXT", help="Answer this and leave. With -, answer all of stdin."),
    ] = None,
    system: Annotated[
        str | None, Option("--system", metavar="TEXT", help="The system prompt, in place of data.system.")
    ] = None,
    temperature: Annotated[
        float, Option("--temperature", metavar="T", help="Sample at this temperature. 0: greedy.")
    ] = 0.0,
    seed: Annotated[
        int | None, Option("--seed", min=0, max=2**32 - 1, metavar="N", help="Makes samples repeatable.")
    ] = None,
    max_new_tokens: Annotated[
        int, Option("--max-new-tokens", min=1, metavar="N", help="The most tokens in a reply.")
    ] = 512,
    plain: Annotated[bool, Option("--plain", help="Continue the text, with no chat template.")] = False,
    step: Step = None,
    dtype: Dtype = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Talk to a model, with the prompt format and stop tokens of its training. Piped lines are turns.

    Example: wb chat latest --prompt "Name three rivers."
    """
    if temperature and not 0.001 <= temperature <= 1000:
        raise WorkbenchError("out of range", where="--temperature", fix="Give 0, or 0.001 to 1000.")
    if prompt == "-":
        prompt = "\n".join(_piped_lines())
    if prompt is not None and not require_utf8(prompt, "--prompt").strip():
        raise WorkbenchError("is empty", where="--prompt", fix="Give the text to answer.")
    if system is not None:
        require_utf8(system, "--system")
    source = find_stored_model(model, overrides(assignments, dtype=dtype), step=step)
    with working(f"Loading {source.name}"):
        from workbench.inference.conversation import ChatSession

        session = ChatSession(source, system, plain, seed, lambda finding: print_findings([finding]))
    print_findings(source.findings)
    if source.checkpoint:
        print_findings([Finding("note", "", f"talking to {source.name}")])
    if session.prompt_format.is_text and not plain:
        print_findings([Finding("note", source.name, "not trained on conversations: it continues the text")])
    elif (form := source.project.settings.data.format.get("prompt")) and not plain:
        print_findings([Finding("note", source.name, f"its prompts had this form in training: {form}")])

    is_interactive = prompt is None and sys.stdin.isatty()
    turns: Iterable[str]
    if prompt is not None:
        turns = [prompt]
    else:
        turns = _obeying_commands(_typed_lines() if is_interactive else _piped_lines(), session.forget)
    show = None if as_json else _show
    replies = []
    for text in turns:
        try:
            reply = session.reply(require_utf8(text, "stdin"), max_new_tokens, temperature, show)
        except WorkbenchError as error:
            if not is_interactive:
                raise
            print_error(error)  # the user can try another turn, without loading the model again
            continue
        replies.append(asdict(reply))
        if not as_json:
            print(flush=True)
        if reply.ended_by in _CUT_SHORT:
            print_findings([Finding("note", "", _CUT_SHORT[reply.ended_by])])
        if reply.ended_by == "interrupt" and not is_interactive:
            raise Exit(130)
    if as_json:
        print_json({"answers": replies})
