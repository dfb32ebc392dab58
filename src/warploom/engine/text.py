"""Between text and tokens: prompts, text that grows a token at a time, and stop strings."""

import copy
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

_REPLACEMENT = "\ufffd"  # what bytes decode to that are no character, or not yet
_UNFINISHED_BYTES = 3  # the most that an unfinished character has, each of which may decode to U+FFFD
_CONTEXT = 2 * _UNFINISHED_BYTES + 2  # characters, enough though both ends cut one and a first space is dropped
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_BYTE_LEVEL = {character: byte for byte, character in bytes_to_unicode().items()}
_MARKER = re.compile(r"[^\w\s]")  # how one begins, unlike an added word or run of spaces
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # end gpt-oss's turn, though its first checkpoints list only the one


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """Raises ValueError, with the cause, if there is none."""
    if not name:
        raise ValueError("the model has no name or folder to load one from")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # from the hub, the file system, or the reader of any of several formats
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} has no tokenizer that loads ({cause})") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # without its files, Transformers may make an empty one
        raise ValueError(f"{name} has no tokenizer files")
    return tokenizer


def _after(before: str, text: str) -> str:
    """The text from where it departs from the earlier one, which is before the end if that was inside a character."""
    while not text.startswith(before):
        before = before[:-1]
    return text[len(before) :]


class Codec:
    """Nobody else may use its tokenizer. Any thread may use the codec."""

    def __init__(self, tokenizer: Any, name: str = "", revision: str | None = None) -> None:
        """name, revision: of the model."""
        self._tokenizer, self.name, self.revision = tokenizer, name, revision
        tokenizer.encode("", verbose=False)  # clears truncation and padding now, so that no later call writes
        vocabulary = tokenizer.get_vocab()
        self.end_tokens: frozenset[int] = frozenset({tokenizer.eos_token_id} - {None})
        if vocabulary.keys() >= _HARMONY_ENDS:
            self.end_tokens |= {vocabulary[name] for name in _HARMONY_ENDS}
        self._longest_token = max(map(len, vocabulary))
        self._size = max(len(tokenizer), max(vocabulary.values()) + 1)  # a model's head may be wider
        self._special = set(tokenizer.all_special_ids)
        if backend := getattr(tokenizer, "backend_tokenizer", None):  # which goes by its own list
            self._special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        self._special_names = {tokenizer.convert_ids_to_tokens(token): token for token in sorted(self._special)}
        self._pieces: dict[int, str] = {}
        self._marks: dict[int, str] = {}
        self._token_bytes: dict[int, bytes] = {}
        self._letter = [vocabulary["a"]] if "a" in vocabulary else []  # after which a token keeps its first space
        self._bytes = {vocabulary[name]: byte for byte in range(256) if (name := f"<0x{byte:02X}>") in vocabulary}
        self._byte_tokens = {byte: token for token, byte in self._bytes.items()}
        spelled = [self._byte_tokens[byte] for byte in _REPLACEMENT.encode() if byte in self._byte_tokens]
        self._byte_fallback = tokenizer.decode(spelled) == _REPLACEMENT

    @property
    def chats(self) -> bool:
        """Whether there is a chat format. mistral-common's tokenizer has code for it, in place of a template."""
        plain = transformers.PreTrainedTokenizerBase.apply_chat_template
        return bool(self._tokenizer.chat_template) or type(self._tokenizer).apply_chat_template is not plain

    @property
    def backend(self) -> Any:
        """The `tokenizers.Tokenizer` behind it, or why there is none."""
        why = f"{type(self._tokenizer).__name__} is not built on the tokenizers library"
        return getattr(self._tokenizer, "backend_tokenizer", why)

    @property
    def template(self) -> str:
        """The chat template's source, or that of them all where there are several."""
        template = getattr(self._tokenizer, "chat_template", None) or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    @template.setter
    def template(self, template: str | None) -> None:
        self._tokenizer.chat_template = template

    def check(self, name: str, text: str, context: int) -> None:
        if len(text) > context * self._longest_token:  # tokenising it could take minutes
            raise ValueError(f"{name} has {len(text)} characters, too many for the context of {context} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None

    def encode(self, name: str, text: str, context: int) -> list[int]:
        """With the tokens that the tokenizer puts around a text, unless it begins with BOS as a rendered chat does."""
        self.check(name, text, context)
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(text, verbose=False)
        if len(tokens) > 1 and tokens[0] == tokens[1] and tokens[0] in self._special:
            return tokenizer.encode(text, add_special_tokens=False, verbose=False)
        bos = None if tokenizer.split_special_tokens else tokenizer.bos_token
        if bos and text.startswith(bos) and len(tokenizer.encode(bos, add_special_tokens=False)) > 1:  # mistral-common
            raise ValueError(f"{name} begins with {bos}, which this tokenizer takes for plain text: pass token ids")
        return tokens

    def encode_pieces(self, name: str, pieces: list[str], context: int) -> list[int]:
        """Of one text, with nothing put around it, and no token that spans two pieces."""
        self.check(name, "".join(pieces), context)
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        tokens, line = encode(pieces[0]), encode("\n")
        for piece in pieces[1:]:
            if len(tokens) > context:
                raise ValueError(f"{name} has too many tokens for the context of {context}")
            after = encode("\n" + piece)  # or SentencePiece would begin it with a space
            tokens += after[len(line) :] if after[: len(line)] == line else encode(piece)
        return tokens

    def apply_template(self, name: str, messages: list[dict[str, Any]], /, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        except Exception as error:  # a template is a program, which may raise anything
            raise ValueError(f"the chat template refused {name}: {error}") from error

    def control_tokens(self) -> dict[str, int]:
        """The special tokens, and the other added ones that the chat template writes, such as <think>."""
        added, template = self._tokenizer.get_added_vocab() if self.template else {}, self.template
        markers = {name: token for name, token in added.items() if _MARKER.match(name) and name in template}
        return markers | self._special_names

    def marking(self, marks: dict[int, str]) -> "Codec":
        """A codec in whose text these tokens, special or not, are these characters."""
        codec = copy.copy(self)
        codec._marks, codec._special, codec._pieces = marks, self._special - marks.keys(), {}
        return codec

    def spell(self, tokens: Iterable[int]) -> str:
        """With the special tokens."""
        known = [token for token in tokens if token < self._size]
        return self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def visible(self, tokens: Iterable[int]) -> list[int]:
        """Those that have text."""
        return [token for token in tokens if token < self._size and token not in self._special]

    def decode(self, visible: list[int]) -> str:
        if self._marks and not self._marks.keys().isdisjoint(visible):
            runs = groupby(visible, self._marks.get)
            return "".join(mark * len([*run]) if mark else self.decode([*run]) for mark, run in runs)
        text = self._tokenizer.decode(visible, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if self._byte_fallback and _REPLACEMENT in text and (mended := self._mend(visible)) != visible:
            return self.decode(mended)
        return text

    def _mend(self, tokens: list[int]) -> list[int]:
        """Spell each bad byte token as U+FFFD, or the tokenizer would also replace the good characters beside it."""
        mended: list[int] = []
        for are_bytes, run in groupby(tokens, self._bytes.__contains__):
            if are_bytes:
                text = bytes(self._bytes[token] for token in run).decode(errors="surrogateescape")
                mended += (self._byte_tokens[byte] for byte in _ESCAPED_BYTE.sub(_REPLACEMENT, text).encode())
            else:
                mended += run
        return mended

    def piece(self, token: int) -> str:
        """The token's text when alone, which may lack a space that it begins with."""
        if token not in self._pieces:
            self._pieces[token] = self.decode(self.visible([token]))
        return self._pieces[token]

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for inside a text, which may be part of a character; a special one has its name."""
        if token not in self._token_bytes:
            name = self._tokenizer.convert_ids_to_tokens(token) if token < self._size else None
            text = name if token in self._special else self.answer(self._letter, [token])
            if self._byte_fallback and token in self._bytes:
                self._token_bytes[token] = bytes([self._bytes[token]])
            elif name and text and _REPLACEMENT in text and _BYTE_LEVEL.keys() >= set(name):
                self._token_bytes[token] = bytes(map(_BYTE_LEVEL.__getitem__, name))
            else:
                self._token_bytes[token] = (text or "").encode()
        return self._token_bytes[token]

    def context(self, tokens: Sequence[int]) -> tuple[list[int], str]:
        """Enough of the last tokens for what follows to decode as it would after all of them, and their text."""
        count = _CONTEXT
        while len(text := self.decode(last := self.visible(tokens[-count:]))) < _CONTEXT and count < len(tokens):
            count *= 2
        return last, text

    def answer(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """What the tokens add to the prompt's text. A character that they finish is theirs."""
        last, before = self.context(prompt)
        return _after(before, self.decode(last + self.visible(tokens)))

    def special_stops(self, stops: Sequence[str], context: int) -> set[int]:
        """The special tokens that these strings name. The text leaves them out, so it would never match."""
        found = set()
        for stop in stops:
            self.check("stop", stop, context)
            for spelling, token in self._special_names.items():
                if spelling == stop:
                    found.add(token)
                elif spelling in stop and stop not in self._special_names:
                    raise ValueError(f"stop holds {stop!r}, but the special token {spelling} can be a stop only alone")
        return found


def find_codec(tokenizer: Any, name: str, revision: str | None = None) -> Codec | str:
    """Of the caller's tokenizer, or else of the model's name or folder; or why there is none."""
    try:
        own = copy.deepcopy(tokenizer)  # its truncation and padding are state, which any thread's call changes
    except Exception as error:  # the Rust library raises no narrower class
        raise TypeError(f"tokenizer cannot be copied, and the engine needs one of its own: {error}") from error
    try:
        return Codec(load_tokenizer(name, revision) if own is None else own, name, revision)
    except ValueError as error:
        return str(error)


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((found for stop in stops if (found := text.find(stop)) >= 0), default=len(text))]


class StreamedText:
    """`Codec.answer` in pieces that no later token can change, up to a stop string. Decodes only the newest tokens."""

    def __init__(self, codec: Codec, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.codec, self.stops = codec, stops
        self.window, self.taken = codec.context(prompt)  # the last tokens, and what is accounted for of their text
        self.held = ""  # the end of the text, which a stop string may turn out to begin with
        self.stopped = False

    def add(self, tokens: Sequence[int]) -> str:
        """The text that these tokens make certain."""
        if self.stopped:
            return ""
        text = self.held + self._decode(tokens)
        certain = before_stop(text, self.stops)
        self.stopped = len(certain) < len(text)
        if not self.stopped:
            tail = range(max(0, len(text) - max(map(len, self.stops), default=0)), len(text))
            starts = (at for at in tail if any(stop.startswith(text[at:]) for stop in self.stops))
            certain = text[: next(starts, len(text))]
        self.held = text[len(certain) :]
        return certain

    def _decode(self, tokens: Sequence[int]) -> str:
        self.window += self.codec.visible(tokens)
        text = self.codec.decode(self.window)
        end = max(len(text.rstrip(_REPLACEMENT)), len(text) - _UNFINISHED_BYTES)
        if new := _after(self.taken, text[:end]):
            unfinished = len(text) - end
            if len(self.window) > 2 * _CONTEXT:
                self.window, text = self.codec.context(self.window)
            self.taken = text[: len(text) - unfinished]
        return new


class StopWatcher:
    """Decoding every token would slow the step, so it waits for one that could hold a stop string's last character."""

    def __init__(self, codec: Codec, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.codec, self.text = codec, StreamedText(codec, prompt, stops)
        self.endings = {_REPLACEMENT, *(stop[-1] for stop in stops)}
        self.unread: list[int] = []

    def stops_at(self, token: int) -> bool:
        self.unread.append(token)
        if " " in self.endings or not self.endings.isdisjoint(self.codec.piece(token)):
            self.text.add(self.unread)
            self.unread.clear()
        return self.text.stopped
