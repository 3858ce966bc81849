"""Checks that a teacher can read its student's tokens, and means the same by each of them."""

from workbench.config.project import Project
from workbench.data.block_size import choose_block_size
from workbench.data.tokenizer import load_tokenizer, own_tokenizer
from workbench.errors import WorkbenchError
from workbench.models.config import model_limits

_FIX = "Name a teacher that has the student's tokenizer, such as a larger model of its family."


def check_teacher(project: Project, key: str, teacher: str, student: str) -> None:
    """Refuse the teacher that the setting `key` names if the two models' logits cannot be compared.

    The teacher's head may have more rows than the student's. Families pad it to a size that suits each model.
    """
    name, where = project.value(key), project.where(key)
    tokenizer = load_tokenizer(project, student)
    ours, theirs = tokenizer.get_vocab(), own_tokenizer(project, teacher).get_vocab()
    if ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda item: (item[1], item[0]))
        ids = [f"id {each[token]}" if token in each else "no id" for each in (theirs, ours)]
        is_added = token in project.settings.data.add_tokens
        raise WorkbenchError(
            f"{name} has another vocabulary than {project.settings.model}: {len(theirs):,} tokens against "
            f"{len(ours):,}, and {token[:40]!r} has {ids[0]} against {ids[1]}",
            where=where,
            fix="Train the teacher with the same data.add_tokens first." if is_added else _FIX,
        )

    positions, rows = model_limits(project, student)
    teacher_positions, teacher_rows = model_limits(project, teacher)
    if rows and teacher_rows and teacher_rows < rows:
        message = (
            f"{name} has a smaller vocabulary than the student: {teacher_rows:,} logits against {rows:,}"
        )
        raise WorkbenchError(message, where=where, fix=_FIX)
    block_size = choose_block_size(project.settings.data.block_size, tokenizer.model_max_length, positions)[0]
    if teacher_positions and teacher_positions < block_size:
        message = f"{name} reads at most {teacher_positions:,} tokens, and the block size is {block_size:,}"
        raise WorkbenchError(message, where=where, fix=f"Set data.block_size: {teacher_positions}.")
