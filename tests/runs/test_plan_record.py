"""`runs` may not import `ds`, so it describes a stored plan with a type of its own."""

from typing import get_type_hints

from workbench.ds.plan import Plan
from workbench.runs.job import PlanRecord


def test_a_plan_record_has_the_fields_of_a_plan():
    assert get_type_hints(PlanRecord) == get_type_hints(Plan)
