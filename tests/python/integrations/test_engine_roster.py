"""The table that says, in an engine's log, who runs each part of a model."""

import pytest

from pagewarp.integrations._engine_parts import Part, Roster


def report(roster):
    """The messages at the levels info and warning."""
    levels = [], []
    roster.report(*(level.append for level in levels))
    return levels


def test_like_layers_share_a_row_and_what_was_left_is_a_warning():
    roster = Roster("vLLM")
    for _ in range(3):
        assert roster.takes(Part.ATTENTION)
        assert not roster.takes(Part.ATTENTION, ["ALiBi", "LoRA"])
        assert roster.takes(Part.EXPERTS, kind="mxfp4")
    table = """pagewarp is running:
  part           runs on   why
  attention      pagewarp
  attention      vLLM      pagewarp does not take ALiBi, LoRA
  mxfp4 experts  pagewarp"""
    assert report(roster) == ([], [table])
    assert report(roster) == ([], [])


@pytest.mark.parametrize("part", Part)
def test_a_variable_turns_each_part_off(monkeypatch, part):
    monkeypatch.setenv(part.variable, "0")
    roster = Roster("SGLang")
    for each in Part:
        assert roster.takes(each) == (each.variable != part.variable)
    [table], [] = report(roster)
    assert f"SGLang    {part.variable} is 0" in table


def test_a_user_who_gets_nothing_is_warned(monkeypatch):
    monkeypatch.setenv("PAGEWARP_ATTENTION", "0")
    roster = Roster("vLLM")
    roster.takes(Part.ATTENTION)
    [], [table] = report(roster)
    assert table.startswith("pagewarp is not running:")
