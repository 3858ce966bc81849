"""Whether a model generates text or scores it, and what its classes are, from its configuration alone."""

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.models.adapters import adapter_config
from workbench.models.config import model_config

MAX_CLASSES_SHOWN = 20


def names_classifier(architectures: list[str] | None) -> bool:
    """Whether a config's `architectures` say that the stored weights have a classification head."""
    return any(str(name).endswith("ForSequenceClassification") for name in architectures or [])


def _has_classification_head(project: Project, model: str) -> bool:
    return names_classifier(model_config(project, model).get("architectures"))


def is_classifier(project: Project, model: str) -> bool:
    """Return whether the model scores a text. A reward model is a classifier with one class."""
    adapter = adapter_config(model)
    if adapter:
        return adapter.get("task_type") == "SEQ_CLS"
    return _has_classification_head(project, model)


def has_towers(project: Project, model: str) -> bool:
    """Return whether the model also encodes images or sound, so that its config nests the text model's."""
    config = model_config(project, model)
    return any(config.get(key) for key in ("text_config", "vision_config", "audio_config"))


def class_names(project: Project, model: str) -> list[str]:
    """List a classifier's classes in the order of its logits."""
    if not _has_classification_head(project, model):
        # A language model, alone or under an adapter, is given a new head with one score.
        return ["LABEL_0"]
    config = model_config(project, model)
    names = config.get("id2label") or {}
    count = len(names) or config.get("num_labels", 2)
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]


def class_index(project: Project, model: str, label: str | int | None, where: object, fix: str) -> int:
    """Return the index of the class that `label` names, by its name in any letter case or by its index.

    No label means the only class, or the last of two. A label that names no class raises an error that lists
    the classes, with the caller's `where` and `fix`.
    """
    names = class_names(project, model)
    if label is None and len(names) <= 2:
        return len(names) - 1
    # Names come second, so that a class called "1" wins over the class at index 1.
    indices = {str(index): index for index in range(len(names))}
    indices |= {name.casefold(): index for index, name in enumerate(names)}
    if label is None or str(label).casefold() not in indices:
        listed = ", ".join(names[:MAX_CLASSES_SHOWN])
        raise WorkbenchError(f"the classifier's classes are {listed}", where=where, fix=fix)
    return indices[str(label).casefold()]


def reward_class(project: Project, model: str) -> int:
    """Return the index of the class whose log-odds are the reward, as the objective's `reward_label` says."""
    settings = project.settings
    label = settings.rollouts.reward_label if settings.rollouts else None
    where = project.where(settings.spec.key("reward_label"))
    return class_index(project, model, label, where, fix="Name the one to reward.")
