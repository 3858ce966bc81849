"""What the parameter statistics should be, in plain PyTorch and float64."""

import json

import pytest


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tables(attempt):
    """By step, then by tensor."""
    layout, *lines = read_lines(attempt.parameters)
    return {
        line["step"]: {
            name: {key: column[index] for key, column in line.items() if key != "step"}
            for index, name in enumerate(layout["name"])
        }
        for line in lines
    }


def expected_row(before, after, gradient):
    before, after = before.detach().double(), after.detach().double()
    is_trained = gradient is not None
    return {
        "mean": after.mean().item(),
        "std": after.std(correction=0).item(),
        "min": after.min().item(),
        "max": after.max().item(),
        "nonfinite": 0,
        "grad_norm": gradient.double().norm().item() if is_trained else None,
        "update_ratio": ((after - before).norm() / after.norm()).item() if is_trained else None,
    }


def assert_rows(table, expected, rel):
    assert table.keys() == expected.keys()
    for name, row in expected.items():
        close = {key: value and pytest.approx(value, rel=rel, abs=1e-12) for key, value in row.items()}
        assert table[name] == close, name
