"""What errors have in common once their particulars, such as ids, are left out."""

import re
from functools import lru_cache
from http import HTTPStatus

from duto.model.text import one_line

_PARTICULARS = re.compile(
    r"""(?i)((?:http|status|error|errno|code) \d{1,3}\b)"""
    r"""|(?<!\w)(?:'[^']*'|"[^"]*"|\d[\w.-]*|[a-f]+\d[\da-f-]{5,}\b)"""
)
_THREE_DIGITS = re.compile(r"(?<![\w/.-])[1-5]\d\d(?![\w/-]|\.\d)")
_ABOUT_HTTP = re.compile(r"(?i)http|status|respon|request|server|upstream|gateway|api|returned")
_PHRASES = {str(status.value): status.phrase.lower() for status in HTTPStatus}
_ABOUT_A_NAME = re.compile(r"(?i)\b(?:Key|Attribute|Name|Import|ModuleNotFound)Error\b|missing")
_NAME = re.compile(r"""['"](?:\D{1,60}|[^\W\d]{1,60}\d)['"]""")


@lru_cache(maxsize=1024)
def kind_of(error: str) -> str:
    """A status code and the name of what is missing tell causes apart, so they stay."""
    text = one_line(error)
    status_at, keeps_names = _status_at(text), _ABOUT_A_NAME.search(text)

    def general(found: re.Match[str]) -> str:
        is_status = found.start() <= status_at < found.end()
        if found[1] or (keeps_names and _NAME.fullmatch(found[0])):
            return found[0]
        return text[status_at : status_at + 3] if is_status else "…"

    return _PARTICULARS.sub(general, text)


def _status_at(text: str) -> int:
    """Where its HTTP status code is, or -1."""
    codes = [found for found in _THREE_DIGITS.finditer(text) if found[0] in _PHRASES]
    for found in codes:
        before, after = text[: found.start()].lower(), text[found.end() :].lower().lstrip(" :,")
        is_announced = re.search(r"(?:http|status|code|error)\W{0,3}$", before)
        if (is_announced and "keyerror" not in before) or after.startswith(_PHRASES[found[0]]):
            return found.start()
    if len(codes) == 1 == len(re.findall(r"\d+", text)) and _ABOUT_HTTP.search(text):
        return codes[0].start()
    return -1
