"""The arithmetic of successive halving: how many trials each rung has, and at which step they stop.

A rung is one round: its trials train up to a share of their run and are ranked, and the better half goes on
(Jamieson and Talwalkar, 2016, https://arxiv.org/abs/1502.07943). The last two both finish. A high learning
rate often trails until its decay, so the closest contest is settled on finished runs.
"""

from fractions import Fraction

from workbench.config.schema import Train
from workbench.schedule import is_evaluated

FINALISTS = 2
LAST_CUT = Fraction(2, 5)
"""The share of a run after which the finalists are chosen. Each earlier rung has half the share of the next.
Eight trials then cost 8/5 + 4/5 + 2 × 3/5 = 3.6 runs, and stop where `eval_every: auto` evaluates anyway."""
SLACK = Fraction(1, 10)
"""How far a stop may move, as a share of its step, to meet a scheduled evaluation. Eight trials then cost at
most 3.76 runs."""


def rung_sizes(trials: int) -> list[int]:
    """Return the number of trials in each rung, such as [8, 4, 2]."""
    sizes = [trials]
    while sizes[-1] > FINALISTS:
        sizes.append((sizes[-1] + 1) // 2)
    return sizes


def stop_steps(train: Train, steps: int, rungs: int) -> list[int]:
    """Return the step at which a run of `steps` steps ends each rung. In a very short run some are equal."""
    shares = [LAST_CUT / 2**halvings for halvings in reversed(range(rungs - 1))]
    return [*(_stop_near(train, steps, share * steps) for share in shares), steps]


def _stop_near(train: Train, steps: int, target: Fraction) -> int:
    """Prefer a step that is evaluated anyway, which saves an evaluation."""
    step = max(int(target), 1)
    for distance in range(int(target * SLACK) + 2):
        for candidate in (step - distance, step + distance):
            if abs(candidate - target) <= target * SLACK and is_evaluated(train, candidate, steps):
                return candidate
    return step
