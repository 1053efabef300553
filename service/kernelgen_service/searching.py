"""Which entries of the list match a search. Both are compared in one spelling: `weights={dtype=u4,group=128}`."""

import json
import re

from kernelgen.hardware.targets import TARGETS

from .models import Summary

_SHORTEST_KEY = 4


def _plain(text: str) -> str:
    """Drop what differs between JSON, the page's rows and what people type: case, quotes, and spaces round signs."""
    text = re.sub(r"\s*[=:]\s*", "=", re.sub("[\"']", "", text.lower()))
    return re.sub(r"\[[^\[\]]*\]", lambda found: found[0].replace(" ", ""), text)


def searched_text(summary: Summary) -> str:
    fields = {"kind": summary.kind, "target": summary.target, **summary.config, **summary.options}
    spelled = (f"{name}={json.dumps(x, separators=(',', ':'), ensure_ascii=False)}" for name, x in fields.items())
    return _plain(" ".join(spelled))


class Query:
    """Every word must match: a target, a number and a field's value whole, and any other word in part."""

    def __init__(self, search: str) -> None:
        words = filter(None, (word.strip(",{}") for word in _plain(search).split()))
        self._patterns = {word: _pattern(word) for word in words}

    def matches(self, key: str, text: str, names: list[str]) -> bool:
        """`text` is the entry's `searched_text`, and `names` are its own or its models'."""
        if names and self._patterns:
            text += " " + _plain(" ".join(f"name={name}" for name in names))
        return all(
            pattern.search(text) or (len(word) >= _SHORTEST_KEY and key.startswith(word))
            for word, pattern in self._patterns.items()
        )


def _pattern(word: str) -> re.Pattern[str]:
    if all(part in TARGETS for part in word.split("@")):
        word = f"target={word}"
    field, sign, value = word.partition("=")
    if word.isdecimal():
        return re.compile(rf"(?<!\d){word}(?!\d)")
    if not sign:
        return re.compile(re.escape(word))
    # The value may also be one of a list's, as in `kernel=3`, or stand for an operand's type, as in `weights=u4`.
    lead = r"(?:\[(?:[^\[\] ]*,)?|\{dtype=)?"
    end = r"(?![\w.@])" if re.search(r"\w$", value) else ""
    return re.compile(rf"(?<!\w){re.escape(field)}={lead}{re.escape(value)}{end}")
