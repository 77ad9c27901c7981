"""Requests that take over finished rows get the tokens and states that they would get alone."""

import pytest
from agreement import refilled


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("llama", {}), ("llama", {"head_dim": 16}), ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2})],
)
def test_refilled_rows_give_transformers_tokens_and_states(architecture, changes):
    refilled(architecture, "cpu", **changes)
