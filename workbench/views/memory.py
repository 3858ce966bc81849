"""`wb config plan` for a person."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from workbench.memory.fit import GIB, Option
from workbench.memory.recommend import Advice
from workbench.views.text import compact, counted, literal

_HEADINGS = {
    "gradients": "grads",
    "optimizer": "optim",
    "activations": "activ",
    "rollouts": "cache",
    "buffers": "buff",
}


def _heading(advice: Advice) -> Iterator[RenderableType]:
    project, plan, machine = advice.current.project, advice.current.plan, advice.machine
    stage = f"Stage {project.stage}: " if project.stage else ""
    yield literal(f"{stage}{project.settings.objective} of {project.settings.model} in {plan.dtype}", "bold")
    for network in advice.workload.networks:
        count = f"{network.base:,}" if network.shape.exact else f"about {compact(network.base)}"
        use = "frozen" if not network.is_trained else "all trained"
        if network.rank:
            use = f"frozen{' in 4 bits' * network.in_4_bits}, with {network.trained:,} trained in an adapter"
        yield literal(f"  {network.name}: {count} parameters, {use}")
    ranks = plan.world_size
    if plan.device == "cuda":
        place = f"{counted(ranks, 'GPU')} of {machine.gpu_memory / GIB:.3g} GiB"
    else:
        place = f"{counted(ranks, 'rank')} on a CPU with {machine.host_memory / GIB:.3g} GiB"
    yield literal(f"  on {place}, were every example {advice.workload.block_size:,} tokens long")


def _table(advice: Advice, options: list[Option]) -> Table:
    unit, name = (GIB, "GiB") if max(x.estimate.device_bytes for x in options) >= GIB else (1 << 20, "MiB")
    parts = [part for part in options[0].estimate.device if any(x.estimate.device[part] for x in options)]
    has_host = advice.current.plan.device == "cuda"

    def size(count: int) -> str:
        return f"{count / unit:,.{1 if count < 100 * unit else 0}f}"

    caption = f"{name} a rank{' (host: a node)' * has_host}. ckpt: gradient checkpointing. *: set now"
    table = Table(
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
        caption=caption,
        caption_justify="left",
        caption_style="dim",
    )
    table.add_column("ZeRO, offload", no_wrap=True)
    for heading in [
        "ckpt",
        *(_HEADINGS.get(part, part) for part in parts),
        "total",
        *["host"] * has_host,
        "fits",
    ]:
        table.add_column(heading, justify="right", no_wrap=True, style="bold" if heading == "total" else "")
    for option in options:
        settings = option.project.settings
        mark = "*" if settings == advice.current.project.settings else ""
        sizes = [*(option.estimate.device[part] for part in parts), option.estimate.device_bytes]
        table.add_row(
            f"{settings.deepspeed.zero_stage} {settings.deepspeed.offload}{mark}",
            "on" if settings.train.gradient_checkpointing else "off",
            *map(size, sizes + [option.host_bytes] * has_host),
            Text("yes", "green") if option.fits else Text("no", "red"),
        )
    return table


def _verdict(advice: Advice, commands: list[str]) -> Iterator[RenderableType]:
    best, lora = advice.best, advice.current.project.settings.lora
    size = (best or advice.current).estimate.checkpoint
    yield Text(
        f"A checkpoint takes {size / GIB:,.1f} GiB."
        if size >= GIB
        else f"A checkpoint takes {size / 2**20:,.1f} MiB."
    )
    if best is None:
        smaller = "" if lora.base_4bit else "lora.base_4bit=true" if lora.rank else "lora.rank=16"
        tries = f"--set {smaller}, " * bool(smaller) + "a lower data.block_size or more --gpus"
        is_pinned = any(option.fits for option in advice.options)
        why = " that deepspeed.template and deepspeed.overrides allow" * is_pinned
        yield Text(f"Nothing fits{why}. Plan again with {tries}.", "bold red")
        return
    passes = f"with up to {best.estimate.pass_tokens:,} tokens a pass"
    if commands:
        yield Text(f"The fastest choice that fits, {passes}:", "bold")
    else:
        yield Text(f"What is set is the fastest choice that fits, {passes}.", "bold green")


def report(advice: Advice, commands: list[str]) -> Iterator[RenderableType]:
    """Without the commands, which must not be wrapped."""
    # Stage 0 in 16 bits is run as stage 1, and on a CPU there is nowhere to offload to.
    shown = [
        option
        for option in advice.options
        if option.project.settings == advice.current.project.settings
        or (
            option.plan.zero_stage == option.project.settings.deepspeed.zero_stage
            and (option.plan.device == "cuda" or option.project.settings.deepspeed.offload == "none")
        )
    ]
    yield from [*_heading(advice), Text(), _table(advice, shown), Text(), *_verdict(advice, commands)]
