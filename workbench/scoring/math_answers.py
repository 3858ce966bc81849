"""Compares mathematical answers through math-verify."""


def same_math(completion: str, reference: str) -> bool:
    """Return whether the completion's final answer is mathematically equal to the reference."""
    from math_verify import parse, verify

    return verify(parse(reference if "$" in reference else f"${reference}$"), parse(completion))
