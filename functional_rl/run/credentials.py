"""Keeps API keys, tokens and passwords out of what a run writes and prints."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from functional_rl._base import naming
from functional_rl._base.errors import SUMMARY, InputError
from functional_rl.tree import Tree

# Matched against a name in lower case, with one underscore between its words.
_CREDENTIAL = re.compile(
    r"(?:^|_)(?:[a-z]*(?:secret|password|passwd|passphrase|credential|apikey|token)s?"
    r"|pwd|pass|auth|authorization|bearer|cookie"
    r"|(?:api|access|account|app|auth|client|license|licence|private|service|session|ssh|subscription)_?keys?"
    r")\d*(?:_|$)"
)
# Such as token_file or pad_token.
_HARMLESS = re.compile(
    r".*_(?:file|path|dir|name|type|mode|env|var)|(?:.*_)?(?:pad|eos|bos|unk|mask|sep|cls)_token"
)
# Any other key is often the name of an entry, so its value decides.
_ANY_KEY = re.compile(r"(?:^|_)keys?$")
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.+/=-]{12,}|[A-Za-z+/=-]{24,}")
_LOGIN = re.compile(r"\w://[^/@\s]+@|\bBearer \S")
_PARAMETER = re.compile(r"""([\w-]+)(?:=|: |["']: ?)["']?([^&;,"'\s]+)""")
_PLACEHOLDER = re.compile(r"<hidden:(\w+)>")
# Anything shorter is a count or a symbol, as in start_token=1.
_SHORTEST = 4
# These hold NAME=VALUE words.
_WORDS = ("wrappers", "eval_wrappers", "env_outline", "")


def is_credential(name: str, value: object) -> bool:
    """By the argument's name or, for such text as an address, a header or JSON, by its content."""
    if isinstance(value, bool) or not isinstance(value, str | int) or not name:
        return False
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()).strip("_")
    if len(str(value)) < (1 if "password" in words else _SHORTEST):
        return False
    named = None if _HARMLESS.fullmatch(words) else _CREDENTIAL.search(words)
    if isinstance(value, int):
        # Such as max_tokens or token_dim.
        return bool(
            named and named.end() == len(words) and not re.search(r"tokens$|cookie|(?:^|_)pass$", words)
        )
    if named or _LOGIN.search(value) or (_ANY_KEY.search(words) and looks_like_a_key(value)):
        return True
    return any(is_credential(inner, x) for inner, x in _PARAMETER.findall(value[:10_000]))


def looks_like_a_key(text: str) -> bool:
    return bool(_LIKE_A_KEY.fullmatch(text))


class Vault:
    """Swaps credentials for placeholders, and back. `values` has each under the name in its placeholder."""

    def __init__(self, values: Mapping[str, object] = {}) -> None:
        self.values = dict(values)

    def hide(self, value: Tree, name: str = "") -> Tree:
        """A value without credentials comes back equal, and with its own types."""
        if isinstance(value, Mapping):
            # In order of name, so that a placeholder does not depend on the order of a dict.
            inner = {key: self.hide(value[key], _inner_name(name, key)) for key in sorted(value, key=str)}
            return {key: inner[key] for key in value}
        if type(value) in (list, tuple):
            # One item may name the next, as in ["--api-key", "..."] or a header's pair.
            names = [
                str(x) if _is_a_flag_or_header(x) and name not in _WORDS else name for x in (None, *value)
            ]
            return type(value)(self.hide(x, own) for x, own in zip(value, names, strict=False))
        if isinstance(value, str) and name in _WORDS:
            return re.sub(r"(?<!\S)[^\W\d]\w*=\S+", self._hidden_word, value)
        if is_credential(name, value) and not _PLACEHOLDER.fullmatch(str(value)):
            return self._placeholder(name, value)
        return value

    def _hidden_word(self, word: re.Match[str]) -> str:
        name, value = naming.keyword(word[0])
        return word[0] if self.hide(value, name) == value else f"{name}={self._placeholder(name, value)}"

    def _placeholder(self, name: str, value: object) -> str:
        label = first = re.sub(r"\W", "_", name).strip("_")
        count = 1
        while label in self.values and self.values[label] != value:
            count += 1
            label = f"{first}_{count}"
        self.values[label] = value
        return f"<hidden:{label}>"

    def reveal(self, value: Tree) -> Tree:
        """A placeholder whose value is unknown stays."""
        if isinstance(value, Mapping):
            return {key: self.reveal(x) for key, x in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.reveal(x) for x in value)
        if not isinstance(value, str):
            return value
        if whole := _PLACEHOLDER.fullmatch(value):
            return self.values.get(whole[1], value)
        return _PLACEHOLDER.sub(
            lambda found: naming.as_word(self.values[found[1]]) if found[1] in self.values else found[0],
            value,
        )


def _names_one(name: object) -> bool:
    return isinstance(name, str) and len(name) < 32 and is_credential(name, "?" * _SHORTEST)


def _is_a_flag_or_header(item: object) -> bool:
    return isinstance(item, str) and _names_one(item) and ("-" in item or not item.islower())


def _inner_name(outer: str, key: object) -> str:
    """All that `credentials={"user": ..., "key": ...}` holds is hidden."""
    return f"{key}_{outer}" if _names_one(outer) and not _names_one(str(key)) else str(key)


def hidden(value: Tree) -> Tree:
    """JSON values, with a placeholder for each credential."""
    return Vault().hide(value)


def given_again(needed: Tree, given: Mapping[str, object], source: object, stored: object) -> Tree:
    """The `needed` part of what is `stored`, with the credentials that are `given` for its placeholders."""
    if not isinstance(given, Mapping):
        raise InputError(f"env_kwargs must be a dict of names and values, got a {type(given).__name__}")
    revealed = Vault(given).reveal(needed)
    if missing := sorted(set(_PLACEHOLDER.findall(repr(revealed)))):
        words = " ".join(f"{name}=..." for name in missing)
        raise InputError(
            f"{source} does not store its {' or '.join(missing)}; give that again, as --env-kwargs {words} "
            "or in env_kwargs="
        )
    for name, value in given.items():
        if f"<hidden:{name}>" not in repr(stored) and f"{name!r}: {value!r}" not in repr(stored):
            raise InputError(f"env_kwargs can only give credentials again, and {source} lacks no {name}")
    return revealed


@contextlib.contextmanager
def scrubbing(arguments: object) -> Iterator[None]:
    """Take the credentials among the arguments out of any error. Gymnasium quotes all of them."""
    try:
        yield
    except Exception as error:
        vault = Vault()
        vault.hide(arguments)
        _scrub(error, vault.values)
        raise


def _scrub(error: BaseException | None, values: Mapping[str, object]) -> None:
    def clean(text: Any) -> Any:
        for name, value in values.items():
            if isinstance(text, str) and len(str(value)) >= _SHORTEST:
                text = text.replace(str(value), f"<hidden:{name}>")
        return text

    while error is not None and values:
        error.args = tuple(clean(x) for x in error.args)
        if hasattr(error, SUMMARY):
            vars(error)[SUMMARY] = clean(getattr(error, SUMMARY))
        if hasattr(error, "__notes__"):
            error.__notes__ = [clean(note) for note in error.__notes__]
        error = error.__cause__ or error.__context__
