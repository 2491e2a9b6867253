"""Keep passwords and tokens out of a recording, which people share."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence

MASK = "***"

_MAX_TEXT = 2000  # characters
_MIN_KNOWN_LENGTH = 8  # a shorter secret could be an ordinary word or number elsewhere
_SECRET_ENDING = re.compile(
    r"(?:secret|password|passwd|passphrase|credentials?|authorization|cookie|signature|apikeys?)$"
    r"|(?:^|_)(?:auth|pass|pwd|pat|sig|dsn)$"
)
# A model's vocabulary has tokens too, and a dictionary has keys.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|[be]os|eo[dt]|unk|sep|cls|mask|stop|start|end|max|min|num|per|next"
    r"|last|first|special|image|placeholder|initializer|unexpected)_?token$"
)
_SECRET_KEY = re.compile(
    r"(?:api|access|secret|private|auth|account|client|license|encryption|signing|master|service"
    r"|subscription|wandb|openai|anthropic|comet|hf|aws|azure)_?key(?:_id)?$"
)
_NOT_SECRET = re.compile(r"(?:^|_)(?:forward|backward|single|first|second|multi|one|two)_pass$")

# A name and what joins it to its value: `token=`, `"token": `, `--token ` or `'--token', `.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(--?[A-Za-z][\w.-]{0,80})(?:["'], *(?=["'][^-])| +(?=[^\s=-]))"""
    r"""|([\w.-]{1,80})["']? ?[=:] ?)"""
)
_VALUE = re.compile(r"""b?"([^"\n]+)|b?'([^'\n]+)|(?:(?:Bearer|Basic|Token) )?([^\s"'&;,)}]+)""")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/?#]+(?=@)|(?<=://)[\w.%-]+:(?!\d+/)[^\s@:]+(?=@)")
_WELL_KNOWN = re.compile(
    r"\b(?:hf_|gh[pousr]_|AKIA)[A-Za-z0-9]{16,}|\b(?:sk-|glpat-|github_pat_|xox[abp]-)[\w-]{20,}"
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
)


def mask_command(command: Sequence[str]) -> list[str]:
    masked = [_mask_patterns(argument) for argument in command]
    for index, start in _secret_arguments(command):
        masked[index] = command[index][:start] + MASK
    return masked


def mask_text(text: str) -> str:
    """An error's message, without secrets and cut to a length that suits a note.

    It may quote a secret without its name, so this process's own are looked for too.
    """
    text = text[: 10 * _MAX_TEXT]  # the real cut comes last, or it could leave half a secret
    known = [sys.orig_argv[index][start:] for index, start in _secret_arguments(sys.orig_argv)]
    known += [value for name, value in os.environ.items() if name != "PWD" and _is_secret(name)]
    for value in sorted(known, key=len, reverse=True):
        if len(value) >= _MIN_KNOWN_LENGTH:
            text = text.replace(value, MASK)
    return _mask_patterns(text)[:_MAX_TEXT]


def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]+", "_", name.lstrip("-")).lower()
    if words.endswith("token"):
        return not _VOCABULARY.search(words)
    if name == "--key" or _SECRET_KEY.search(words):
        return True
    return bool(_SECRET_ENDING.search(words)) and not _NOT_SECRET.search(words)


def _secret_arguments(command: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Which arguments end with a secret, and where in each it starts."""
    for index, argument in enumerate(command):
        named = re.match(r"([\w.+-]+)(=|$)", argument)
        if not named or not _is_secret(named[1]):
            continue
        following = command[index + 1] if index + 1 < len(command) else "--"
        if named[2]:
            yield index, named.end()
        elif argument.startswith("-") and not following.startswith("--"):
            yield index + 1, 0


def _mask_patterns(text: str) -> str:
    text = _WELL_KNOWN.sub(MASK, _URL_CREDENTIALS.sub(MASK, text))
    pieces, done = [], 0
    for named in _NAME.finditer(text):
        name, start = named[1] or named[2], named.start()
        key_in_url = name == "key" and text[start - 1 : start] in ("?", "&")
        secret = start >= done and (key_in_url or _is_secret(name))
        if secret and (value := _VALUE.match(text, named.end())):
            pieces += [text[done : value.start(value.lastindex or 0)], MASK]
            done = value.end()
    return "".join(pieces) + text[done:]
