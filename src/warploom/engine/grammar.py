"""What an answer must look like: from a JSON schema or a regex to a grammar, which llguidance compiles."""

import json
import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from warploom.engine.matching import PLACE, Compiled, cause

MOST_CHARACTERS = 100_000  # of a schema, as compact JSON
MOST_KEYS, MOST_PATTERN = 1000, 2000  # of one object in it, and characters of a regex: compiling either is quadratic
MOST_WHOLE = 2**53  # llguidance rounds a schema's numbers to doubles
MOST_MULTIPLE = 100_000  # it visits every remainder of a multipleOf, and of those that it combines
_WHITESPACE = r"[ \t\r\n]{1,24}"  # bounded, or a model that favours it would never close its object
_ANY_TEXT = "(?s:.*)"
_OPTIONS = '%llguidance {"no_forcing": true}'  # or every mask would tokenise all the text that is certain to come
_ITEMS_PER_KEY = 8  # room in the parser for each optional property that may come next
_CACHED = 16  # grammars
_STACK_BYTES = 1 << 29  # llguidance follows $refs by recursion, and an overflow would end the process
_STACK_LOCK = threading.Lock()  # the size of new threads' stacks is one setting for the whole process


class Json(NamedTuple):
    name: str  # for errors
    schema: Any


class Regex(NamedTuple):
    name: str
    pattern: Any


class Until(NamedTuple):
    """Any text, up to and including the marker."""

    marker: str


class OneOf(NamedTuple):
    parts: "list[Part]"


class Repeat(NamedTuple):
    """Once or more."""

    part: "Part"


Part = str | list["Part"] | Json | Regex | Until | OneOf | Repeat  # a string may spell special tokens
SPACE = OneOf([Regex("whitespace", _WHITESPACE), []])


def constraint(json_schema: Any, regex: Any) -> Json | Regex | None:
    if json_schema is not None and regex is not None:
        raise ValueError("json_schema and regex are both given, but an answer can follow only one")
    if json_schema is not None:
        return Json("json_schema", json_schema)
    return None if regex is None else Regex("regex", regex)


def _within(what: str, size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"{what} is {size}, but the limit is {most}")


def _checked_object(divisors: set[int], members: dict[str, Any]) -> dict[str, Any]:
    """divisors: the digits of each multipleOf so far."""
    _within("the number of keys in an object", len(members), MOST_KEYS)
    if (multiple := members.get("multipleOf")) and isinstance(multiple, int | float):
        number = Decimal(str(float(multiple))).normalize()
        divisors.add(int(number.scaleb(max(0, -int(number.as_tuple().exponent)))))
        _within("the least common multiple of its multipleOf values' digits", math.lcm(*divisors), MOST_MULTIPLE)
    keyed = members.get("patternProperties")
    for pattern in (members.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
        _within("the length of a pattern", len(pattern) if isinstance(pattern, str) else 0, MOST_PATTERN)
    return members


def _checked_whole(digits: str) -> int:
    _within("the size of a whole number", abs(int(digits)), MOST_WHOLE)
    return int(digits)


def _schema_rule(name: str, schema: Any) -> str:
    if not isinstance(schema, str | Mapping):
        raise TypeError(f"{name} must be a mapping or its JSON text, not {type(schema).__name__}")
    compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    try:
        text = compact(json.loads(schema) if isinstance(schema, str) else dict(schema))
        _within("its length in characters", len(text), MOST_CHARACTERS)
        text.encode()
        schema = json.loads(text, object_hook=partial(_checked_object, set()), parse_int=_checked_whole)
        if not isinstance(schema, dict):
            raise ValueError("it is not a JSON object")
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is refused: {error}") from None
    # A schema's own x-guidance could turn off the bound on whitespace, or have keywords ignored.
    return "%json " + compact(schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE}})


def _regex_rule(name: str, pattern: Any) -> str:
    from llguidance import regex_to_lark

    if not isinstance(pattern, str):
        raise TypeError(f"{name} must be a string, not {type(pattern).__name__}")
    try:
        _within("its length in characters", len(pattern), MOST_PATTERN)
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # which llguidance would drop
            raise ValueError("it ends inside an escape")
        return f"/{regex_to_lark(pattern, 'd')}/"
    except ValueError as error:
        raise ValueError(f"{name} is refused: {error}") from None


class _Lark:
    """A part in llguidance's Lark syntax. Each rule has a line, so the place of an error tells whose it is."""

    def __init__(self, part: Part, special: Mapping[str, int]) -> None:
        self.special, self.lines = special, [_OPTIONS]
        self.names: dict[int, str] = {}  # by line, from 1
        self.lines.append(f"start: {self._expression(part)}")

    def _rule(self, body: str, kind: str = "rule", attributes: str = "") -> str:
        name = f"{kind}_{len(self.lines)}"
        self.lines.append(f"{name}{attributes}: {body}")
        return name

    def _pieces(self, text: str) -> list[str]:
        spelled = sorted((name for name in self.special if name in text), key=len, reverse=True)
        return [*filter(None, re.split(f"({'|'.join(map(re.escape, spelled))})", text) if spelled else [text])]

    def _literal(self, piece: str) -> str:
        return f"<[{self.special[piece]}]>" if piece in self.special else json.dumps(piece, ensure_ascii=False)

    def _expression(self, part: Part) -> str:
        match part:
            case Json(name, given) | Regex(name, given):
                self.names[len(self.lines) + 1] = name
                return self._rule((_schema_rule if isinstance(part, Json) else _regex_rule)(name, given))
            case Until(marker):
                first, *rest = self._pieces(marker)
                text, spelling = f"/{_ANY_TEXT}/", json.dumps(first, ensure_ascii=False)
                if first in self.special:  # spelled in ordinary tokens, it would end the text for a parser alone
                    before = self._rule(f"{text} & ~({text} {spelling} {text})", "TEXT")
                    return f"{before}? {self._expression(marker)}"
                return f"{self._rule(f'{text} {spelling}', attributes='[lazy]')} {self._expression([*rest])}"
            case OneOf(parts):
                return f"({' | '.join(map(self._expression, parts))})"
            case Repeat(repeated):
                return f"({self._expression(repeated)})+"
            case str():
                return " ".join(map(self._literal, self._pieces(part))) or '""'
            case _:
                return " ".join(map(self._expression, part)) or '""'


def _compile(tokenizer: Any, grammar: str) -> Compiled:
    from llguidance import LLMatcher, LLParserLimits
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

    limits = LLParserLimits(max_items_in_row=_ITEMS_PER_KEY * MOST_KEYS, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    mask = allocate_token_bitmask(1, tokenizer.vocab_size)
    fill_next_token_bitmask(matcher, mask)
    return Compiled(matcher, mask[0])


def _start_compiling(tokenizer: Any, grammar: str) -> Future[Compiled]:
    pool = ThreadPoolExecutor(1, "warploom grammar")
    with _STACK_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return pool.submit(_compile, tokenizer, grammar)
        finally:
            threading.stack_size(usual)
            pool.shutdown(wait=False)


class GrammarCompiler:
    """For one tokenizer and head. Any thread may use it, it can be pickled, and it loads nothing until it is used."""

    def __init__(self, backend: Any, width: int, eos: Iterable[int]) -> None:
        """backend: the `tokenizers.Tokenizer`, or why there is none."""
        self.backend, self.width, self.eos = backend, width, sorted(token for token in eos if 0 <= token < width)

    def __reduce__(self) -> tuple[Any, ...]:
        return GrammarCompiler, (self.backend, self.width, self.eos)

    @cached_property
    def _tokenizer(self) -> Any:
        """llguidance's, or why there is none."""
        if isinstance(self.backend, str) or not self.eos:
            return self.backend if isinstance(self.backend, str) else "it has no EOS token"
        from llguidance import LLTokenizer

        size = max(self.width, max(self.backend.get_vocab().values()) + 1)  # no mask allows a head's padding
        try:
            return LLTokenizer(self.backend.to_str(), n_vocab=size, eos_token=self.eos)
        except ValueError as error:
            return f"llguidance says: {cause(str(error))}"

    @cached_property
    def _special(self) -> dict[str, int]:
        """Those that llguidance never takes for text, which include added tokens such as </think>."""
        added = self.backend.get_added_tokens_decoder()
        return {added[token].content: token for token in added if self._tokenizer.is_special_token(token)}

    @cached_property
    def _recent(self) -> Callable[[str], Future[Compiled]]:
        return lru_cache(_CACHED)(partial(_start_compiling, self._tokenizer))

    def start(self, grammar: str) -> Future[Compiled]:
        """Compile it on a thread of its own, without the GIL, unless it is among the last few."""
        return self._recent(grammar)

    def prepare(self) -> str | None:
        """Index the vocabulary, which happens once and holds the GIL. Returns why it cannot be done, if so."""
        return self._tokenizer if isinstance(self._tokenizer, str) else None

    def compile(self, name: str, part: Part) -> str:
        """The grammar, once it is known to work. name: for an error that no one part is to blame for."""
        if why := self.prepare():
            raise ValueError(f"{name} needs a tokenizer to match tokens with, but {why}")
        lark = _Lark(part, self._special)
        if error := self.start(grammar := "\n".join(lark.lines)).result().matcher.get_error():
            place = PLACE.match(error)
            raise ValueError(f"{lark.names.get(int(place[1]), name) if place else name} is refused: {cause(error)}")
        return grammar
