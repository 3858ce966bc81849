"""Whether a model writes text or scores it, from its configuration alone."""

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.models.adapters import adapter_config
from workbench.models.config import model_config


def _has_classes(project: Project, model: str) -> bool:
    architectures = model_config(project, model).get("architectures") or []
    return any(str(name).endswith("ForSequenceClassification") for name in architectures)


def is_classifier(project: Project, model: str) -> bool:
    """A reward model is a classifier with one class."""
    adapter = adapter_config(model)
    return adapter.get("task_type") == "SEQ_CLS" if adapter else _has_classes(project, model)


def class_names(project: Project, model: str) -> list[str]:
    if not _has_classes(project, model):
        return ["LABEL_0"]
    config = model_config(project, model)
    names = config.get("id2label") or {}
    return [str(names.get(str(n), f"LABEL_{n}")) for n in range(len(names) or config.get("num_labels", 2))]


def reward_class(project: Project, model: str) -> int:
    """The number of the class that `reward_label` means."""
    rollouts, names = project.settings.rollouts, class_names(project, model)
    label = rollouts.reward_label if rollouts else None
    if label is None and len(names) <= 2:
        return len(names) - 1
    numbers = {str(n): n for n in range(len(names))} | {name.casefold(): n for n, name in enumerate(names)}
    if label is None or str(label).casefold() not in numbers:
        raise WorkbenchError(
            f"the classifier's classes are {', '.join(names[:20])}",
            where=project.where(f"{project.settings.objective}.reward_label"),
            fix="Name the one to reward.",
        )
    return numbers[str(label).casefold()]
