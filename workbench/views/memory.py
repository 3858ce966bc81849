"""Lay out the memory plan of `wb config plan` for a terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from workbench.ds.plan import LONG_CONTEXT_KEYS
from workbench.memory.fit import GIB, MemoryOption, fits_device
from workbench.memory.recommend import Advice
from workbench.memory.simulate import UNSEEN, NotSimulated, Simulation
from workbench.memory.workload import Network
from workbench.views.text import compact, counted, literal

_MIB = 1 << 20
_SHORT_HEADINGS = {
    "gradients": "grads",
    "optimizer": "optim",
    "activations": "activ",
    "rollouts": "cache",
    "buffers": "buff",
}
"""Column headings for the estimate's parts, which keep the table within 80 columns."""


def report(advice: Advice, commands: list[str]) -> Iterator[RenderableType]:
    """Yield the models, the table of options and the verdict.

    The caller prints `commands` itself after these, since a command that is wrapped cannot be pasted.
    """
    yield from _heading(advice)
    yield Text()
    yield _table(advice, [option for option in advice.options if _is_worth_a_row(option, advice)])
    yield Text()
    if advice.simulation:
        yield from _simulation(advice, advice.simulation)
        yield Text()
    yield from _verdict(advice, commands)


def _is_current(option: MemoryOption, advice: Advice) -> bool:
    return option.project.settings == advice.current.project.settings


def _is_worth_a_row(option: MemoryOption, advice: Advice) -> bool:
    if _is_current(option, advice):
        return True
    deepspeed = option.project.settings.deepspeed
    if option.plan.zero_stage != deepspeed.zero_stage:
        return False  # stage 0 in 16 bits is run as stage 1, which has its own row
    return option.plan.device == "cuda" or deepspeed.offload == "none"  # a CPU has nowhere to offload to


def _heading(advice: Advice) -> Iterator[RenderableType]:
    project = advice.current.project
    plan = advice.current.plan
    stage = f"Stage {project.stage}: " if project.stage else ""
    yield literal(f"{stage}{project.settings.objective} of {project.settings.model} in {plan.dtype}", "bold")
    for network in advice.workload.networks:
        parameters = _count(network.base_parameters, network)
        yield literal(f"  {network.name}: {parameters} parameters, {_what_is_trained(network)}")
        if network.stored_format:
            stays = network.quantized_bytes(project.settings) is not None
            held = "stays so" if stays else f"is unpacked to {plan.dtype}"
            yield literal(f"    It is stored in {network.stored_format}, and {held} in memory.")
        if network.why_inexact:
            yield literal(f"    Not exact: {network.why_inexact.rstrip('.')}.", "yellow")
    if plan.device == "cuda":
        machine = f"{counted(plan.world_size, 'GPU')} of {advice.machine.gpu_memory / GIB:.3g} GiB"
    else:
        memory = f"{advice.machine.host_memory / GIB:.3g} GiB"
        machine = f"{counted(plan.world_size, 'rank')} on a CPU with {memory}"
    yield literal(f"  on {machine}, if every example is {advice.workload.block_size:,} tokens long")


def _count(parameters: int, network: Network) -> str:
    return f"{parameters:,}" if network.counts.exact else f"about {compact(parameters)}"


def _what_is_trained(network: Network) -> str:
    if not network.is_trained:
        return "frozen"
    if not network.lora_rank:
        towers = network.base_parameters - network.trained_parameters
        return f"all trained but {_count(towers, network)}" if towers else "all trained"
    frozen = "frozen in 4 bits" if network.base_4bit else "frozen"
    return f"{frozen}, with {_count(network.trained_parameters, network)} trained in an adapter"


def _unit_for(size: int) -> tuple[int, str]:
    """Return the bytes in the unit that suits `size`, and that unit's name."""
    return (GIB, "GiB") if size >= GIB else (_MIB, "MiB")


def _size(size: int) -> str:
    unit, unit_name = _unit_for(size)
    return f"{size / unit:,.1f} {unit_name}"


def _cell(size: int, unit: int) -> str:
    decimals = 1 if size < 100 * unit else 0
    return f"{size / unit:,.{decimals}f}"


def _checkpointing(option: MemoryOption) -> str:
    if not option.project.settings.train.gradient_checkpointing:
        return "off"
    return "T" * option.plan.tiled_mlp + "H" * option.plan.offload_activations or "on"


def _table(advice: Advice, options: list[MemoryOption]) -> Table:
    estimates = [option.estimate for option in options]
    unit, unit_name = _unit_for(max(estimate.device_bytes for estimate in estimates))
    # A part that is zero in every row gets no column.
    parts = [part for part in estimates[0].parts if any(estimate.parts[part] for estimate in estimates)]
    shows_host = advice.current.plan.device == "cuda"

    headings = ["ckpt", *(_SHORT_HEADINGS.get(part, part) for part in parts), "total"]
    units = f"{unit_name} per rank"
    if shows_host:
        headings.append("host")
        units += " (host: per node)"
    checkpointing = "gradient checkpointing"
    if any(option.plan.tiled_mlp or option.plan.offload_activations for option in options):
        checkpointing += ", with a tiled MLP (T) or with its activations in host memory (H)"
    table = Table(
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
        caption=f"{units}. ckpt: {checkpointing}. *: set now",
        caption_justify="left",
        caption_style="dim",
    )
    table.add_column("ZeRO, offload", no_wrap=True)
    for heading in [*headings, "fits"]:
        table.add_column(heading, justify="right", no_wrap=True, style="bold" if heading == "total" else "")

    for option in options:
        settings = option.project.settings
        mark = "*" if _is_current(option, advice) else ""
        sizes = [*(option.estimate.parts[part] for part in parts), option.estimate.device_bytes]
        if shows_host:
            sizes.append(option.host_bytes)
        table.add_row(
            f"{settings.deepspeed.zero_stage} {settings.deepspeed.offload}{mark}",
            _checkpointing(option),
            *(_cell(size, unit) for size in sizes),
            Text("yes", "green") if option.fits else Text("no", "red"),
        )
    return table


def _simulation(advice: Advice, result: Simulation | NotSimulated) -> Iterator[RenderableType]:
    if isinstance(result, NotSimulated):
        yield literal(result.note, "yellow")
        return
    current = advice.current
    fits = fits_device(current.plan, advice.machine, result.peak_bytes)
    peak = Text(f"{_size(result.peak_bytes)}, estimated {_size(current.estimate.device_bytes)}: ")
    peak.append_text(Text("it fits", "green") if fits else Text("it does not fit", "red"))
    rows = {
        "peak": peak,
        "falls in": literal(f"{result.peak_phase}, at {result.peak_place}"),
        "by phase": Text(", ".join(_largest_phases(result))),
        "sends": Text(f"{_size(result.sent_bytes)} a step, to the other ranks"),
    }
    if result.prefetched is not None and current.plan.world_size > 1:
        rows["prefetches"] = Text(f"{result.prefetched:.0%} of the weights that it gathers")
    if current.plan.device == "cuda":
        waits, inside = sum(result.waits.values()), sum(result.micro_batch_waits.values())
        rows["host copies"] = Text(f"{_size(result.copied_bytes)} a step, to and from the GPU")
        rows["host waits"] = Text(
            f"{counted(waits, 'synchronisation')} a step, {inside:,} inside micro-batches"
        )
    if result.mixed_devices:
        rows["would fail"] = literal(f"GPU and host tensors meet in {result.mixed_devices[0]}", "red")
    rows["cannot see"] = Text("; ".join(UNSEEN), "dim")
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(name, value)
    yield Text("What is set, simulated for one rank:", "bold")
    yield table


def _largest_phases(result: Simulation) -> list[str]:
    ranked = sorted(result.phase_peaks.items(), key=lambda item: -item[1])
    return [f"{phase} {_size(size)}" for phase, size in ranked[:3]]


def _verdict(advice: Advice, commands: list[str]) -> Iterator[RenderableType]:
    estimate = (advice.fastest or advice.current).estimate
    yield Text(f"A checkpoint takes {_size(estimate.checkpoint_bytes)}.")
    yield Text(f"The final model takes {_size(estimate.model_bytes)}, and so do the best step's weights.")
    if advice.fastest is None:
        yield Text(_nothing_fits(advice), "bold red")
        return
    if advice.current.plan.world_size > 1:
        yield Text(_traffic(advice.current, advice.fastest))
    micro_batch = f"at {advice.fastest.estimate.micro_batch_tokens:,} tokens per micro-batch"
    if turned_on := [f"train.{key}" for key in LONG_CONTEXT_KEYS if getattr(advice.fastest.plan, key)]:
        micro_batch += f", with {' and '.join(turned_on)} on"
    if commands:
        yield Text(f"The fastest choice that fits, {micro_batch}:", "bold")
    else:
        yield Text(f"What is set is the fastest choice that fits, {micro_batch}.", "bold green")


def _traffic(current: MemoryOption, fastest: MemoryOption) -> str:
    now, then = _size(current.estimate.sent_bytes), _size(fastest.estimate.sent_bytes)
    return f"A rank sends {now} a step" + ("." if now == then else f", and {then} under the choice below.")


def _nothing_fits(advice: Advice) -> str:
    lora = advice.current.project.settings.lora
    remedies = "a lower data.block_size or more GPUs (--nproc)"
    # Suggest the next step down: first LoRA, then QLoRA, which a model that is stored quantised cannot take.
    if not lora.base_4bit and not (lora.rank and advice.workload.policy.stored_format):
        setting = "lora.base_4bit=true" if lora.rank else "lora.rank=16"
        remedies = f"--set {setting}, {remedies}"
    verdict = "Nothing fits"
    if any(option.fits for option in advice.options):
        verdict += " that deepspeed.template and deepspeed.overrides allow"
    return f"{verdict}. Plan again with {remedies}."
