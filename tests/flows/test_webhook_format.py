"""The webhook is offered only for services that accept its body."""

import re

from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY


def test_manual_does_not_offer_microsoft_teams():
    """A Workflows webhook of Teams requires an Adaptive Card, and Morrow posts `{"text": ...}`."""
    pages = [PACKAGE_DIRECTORY / "README.md", PACKAGE_DIRECTORY / "params.yaml", *PACKAGE_DIRECTORY.glob("docs/*.md")]
    text = " ".join(page.read_text(encoding="utf-8") for page in pages)
    assert "A Slack-compatible URL" in text
    assert not re.search(r"\bTeams\b(?!\s+is\s+not\s+supported)", text)
