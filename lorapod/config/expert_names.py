"""The words by which the names of Wan 2.2's two files say which expert each is for."""

import re

# As in x_high_noise, x-HIGH, xHighNoise and x_lownoise.
_NOISE_WORD = re.compile(r"(?:(?<![A-Za-z])(?:high|low|HIGH|LOW)|High|Low)(?=noise|[^a-z]|$)")
_OPPOSITES = {"high": "low", "low": "high", "High": "Low", "Low": "High", "HIGH": "LOW", "LOW": "HIGH"}


def noise_level_named(name: str) -> str | None:
    """Return "high" or "low" if a name has just one of these words."""
    words = {word.lower() for word in _NOISE_WORD.findall(name)}
    return words.pop() if len(words) == 1 else None


def partner_name(name: str) -> str:
    """Return the name of the pair's other file."""
    return _NOISE_WORD.sub(lambda word: _OPPOSITES[word[0]], name)
