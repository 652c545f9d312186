"""Reading every token's bytes out of an engine's tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from lensvllm.plan.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_known: WeakKeyDictionary[Any, Vocabulary] = WeakKeyDictionary()


def engine_vocabulary(engine: Any) -> Vocabulary:
    if engine not in _known:
        size = engine.model_config.get_vocab_size()
        _known[engine] = read_vocabulary(engine.tokenizer, size)
    return _known[engine]


def read_vocabulary(tokenizer: Any, size: int) -> Vocabulary:
    """Without a tokenizer, each token reads as its id in angle brackets."""
    if tokenizer is None:
        return Vocabulary.from_pieces([b"<%d>" % i for i in range(size)])
    special = set(tokenizer.all_special_ids)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.decoder is None:
        texts = (tokenizer.decode([i], skip_special_tokens=False) for i in range(len(tokenizer)))
        return Vocabulary.from_pieces([text.encode(errors="replace") for text in texts], special)
    to_bytes = _piece_reader(json.loads(backend.decoder.__getstate__()))
    ids = backend.get_vocab(with_added_tokens=True)
    pieces = [b""] * (max(ids.values()) + 1)
    added = backend.get_added_tokens_decoder()
    for token, i in ids.items():
        pieces[i] = added[i].content.encode() if i in added else to_bytes(token)
    return Vocabulary.from_pieces(pieces, special | {i for i in added if added[i].special})


def _piece_reader(decoder: dict[str, Any]) -> Callable[[str], bytes]:
    kinds = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in kinds:
        # Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 on.
        printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
        table = dict(enumerate((byte for byte in range(256) if byte not in printable), 256))
        return lambda token: token.translate(table).encode("latin-1", errors="replace")
    if "WordPiece" in kinds:
        prefix = kinds["WordPiece"]["prefix"]
        return lambda t: (t.removeprefix(prefix) if t.startswith(prefix) else f" {t}").encode()

    def sentencepiece(token: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("\u2581", " ").encode()

    return sentencepiece
