"""Train the small tokenizers under tokenizer/testdata, and record what Hugging Face's tokenizers makes of texts.

    python scripts/tokenizer_fixtures.py

It also records hashes for the public tokenizers in ../shared/data, and for two models in the Hugging Face cache.
"""

import hashlib
import json
import random
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).resolve().parent.parent
TESTDATA = ROOT / "tokenizer" / "testdata"
SHARED = ROOT.parent / "shared" / "data" / "tokenizers"
MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]

Json = dict[str, Any]

CORPUS = """\
The router sends each token to the experts that suit it, and the ranks send their answers back.
Hello there! What is the weather in Paris today? It's 21 degrees, and I'll tell you when it rains.
The user asks, the assistant answers, and the system says how. They're done when the answer is whole.
def route(tokens, experts):
    for token in tokens:
        if token.score > 0.5:
            yield {"name": token.name, "arguments": {"count": 100, "city": "Paris"}}

Le café est fermé, mais l'été est déjà là. Die Größe der Straße ändert sich. Привет, как дела? Привет!
你好，世界。今天的天气很好。你好！こんにちは、世界。 🙂 🙂 2024 2025 1000 ... --- === aaaa aaaaaaaa
"""

TINY_TEMPLATE = r"""{%- if tools %}
    {{- '<|im_start|>system\nCall a tool as <tool_call>{"name": ..., "arguments": ...}</tool_call>\n' }}
    {{- tools | tojson + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role not in ['system', 'user', 'assistant', 'tool'] %}
        {{- raise_exception('Unknown role: ' + message.role) }}
    {%- endif %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>' + message.reasoning_content + '</think>' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking %}{{ '<think>' }}{% endif %}
{%- endif %}"""


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def tiny() -> None:
    """Write the model folder that other packages' tests use: 320 tokens and a ChatML template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=316,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_tokens(
        [AddedToken(t, normalized=False) for t in ("<think>", "</think>", "<tool_call>", "</tool_call>")]
    )
    write_json(TESTDATA / "tiny" / "tokenizer.json", json.loads(tokenizer.to_str()))
    write_json(TESTDATA / "tiny" / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": TINY_TEMPLATE})


# Texts are random runs of these, so that every kind of boundary meets every other.
PIECES = [
    " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\x0b", "\x1c", "\x85", "\xa0", "\u2003",
    "\u2028", "\u3000", "\u200b", "the", " the", "The", "ROUTER", "tokenName", "a", "aaaaaaa", "_", "'s",
    "'S", "'ll", "'RE", "’s", "'ſ", "İ", "ΟΣ", "ǅ", "ß", "1", "2024", "1234567", "3.14", "²", "½", "Ⅷ",
    "٣", ".", "...", "!?", "--", "/", "{", '":', "$", "\\", "\x00", "\x7f", "\xad", "é", "e\u0301",
    "\u0323\u0307", "Å", "ﬁ", "Ａ", "Привет", "你好", "々", "世界。", "こんにちは",
    "カー", "한글", "\u1112\u1161\u11ab",
    "مرحبا", "नमस्ते", "สวัสดี", "🙂", "👩\u200d👩\u200d👧", "🇫🇷", "\ufeff", "\ufffd", "\U0010ffff", "▁", "Ġ",
    "<0x41>", "<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|", "<l>",
    "<r>", "<é>", "word", "|||IP_ADDRESS|||",
]  # fmt: skip


def texts() -> list[str]:
    rng = random.Random(1)
    marks = "\u0301\u0323\u0308" * 25  # longer than the runs that Unicode's stream-safe form allows
    fixed = [
        "",
        " ",
        " a",
        "a ",
        "  a",
        "<s>a",
        "<s> a</s>",
        " <l> word <r> words a_word",
        "e" + marks + "\u034f" + marks,
    ]
    return fixed + CORPUS.splitlines() + ["".join(rng.choices(PIECES, k=rng.randint(1, 14))) for _ in range(200)]


def added(content: str, *flags: str) -> Json:
    options = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": 0, "content": content, **{option: option in flags for option in options}}


def train_byte_level() -> Json:
    """Train with no splitting, so that tokens span words and a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=12,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts(), trainer)
    return dict(json.loads(tokenizer.to_str()))


def train_sentencepiece() -> Json:
    """Train a tokenizer laid out as Llama 2's and Mixtral's are."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    special = ["<unk>", "<s>", "</s>"] + [f"<0x{b:02X}>" for b in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, max_token_length=8, show_progress=False)
    tokenizer.train_from_iterator(CORPUS.splitlines(), trainer)
    spec = dict(json.loads(tokenizer.to_str()))
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return spec | {
        "added_tokens": spec["added_tokens"][:3],
        "normalizer": sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace({"String": " "}, "▁")),
        "pre_tokenizer": None,
        "post_processor": around(["<s>"], []),
        "decoder": sequence(
            "decoders", replace({"String": "▁"}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip
        ),
    }


def sequence(key: str, *stages: Json) -> Json:
    return {"type": "Sequence", key: list(stages)}


def replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def around(before: list[str], after: list[str]) -> Json:
    def tokens(names: list[str]) -> list[Json]:
        return [{"SpecialToken": {"id": name, "type_id": 0}} for name in names]

    single = [*tokens(before), {"Sequence": {"id": "A", "type_id": 0}}, *tokens(after)]
    special = {name: {"id": name, "ids": [i + 1], "tokens": [name]} for i, name in enumerate(["<s>", "</s>"])}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


def byte_level(prefix: bool = False, regex: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": False, "use_regex": regex}


def split(expression: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": expression}, "behavior": behavior, "invert": invert}


def words(*stages: Json) -> Json:
    return {"pre_tokenizer": sequence("pretokenizers", *stages, byte_level())}


def published_splits() -> dict[str, list[str]]:
    """Return the expressions by which the main families split words."""
    short, lead, rest = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    signs = r"| ?[^\s\p{L}\p{N}]+[\r\n]*"

    def cased(but: str) -> str:
        upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
        return rf"{lead}{upper}*{lower}+{short}?|{lead}{upper}+{lower}*{short}?|\p{{N}}{{1,3}}"

    return {
        "Qwen": [rf"{short}|{lead}\p{{L}}+|\p{{N}}{signs}{rest}"],
        "Llama 3": [rf"{short}|{lead}\p{{L}}+|\p{{N}}{{1,3}}{signs}{rest}"],
        "gpt-oss": [cased("") + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + rest],
        "Kimi": [r"[\p{Han}]+|" + cased(r"&&[^\p{Han}]") + signs + rest],
        "DeepSeek V3": [
            r"\p{N}{1,3}",
            "[一-龥\u3040-ゟ゠-ヿ]+",
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
            r"""|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*""" + rest,
        ],
        "possessive": [
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
            r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s"
        ],
        "anchors": [r"^\s+|\s+$|\d+|.\z"],
    }


def variants() -> dict[str, tuple[str, Json]]:
    """Return, by name, a trained file and the entries to replace in it. Those of the model are merged."""
    odd = [
        added("<l>", "lstrip"),
        added("<r>", "rstrip", "special"),
        added("word", "single_word"),
        added("<é>", "normalized"),
    ]
    odd += [added("<s>", "special"), added("<|"), added("<|im_end|>", "special"), added("    ", "normalized")]
    changes = {f"split as {name}": words(*map(split, steps)) for name, steps in published_splits().items()}
    changes |= {form: {"normalizer": {"type": form}} for form in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")}
    for behavior in ("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"):
        changes[behavior] = words(split(r"[\s.]", behavior))
        changes[behavior + ", inverted"] = words(split(r"\p{L}{1,3}", behavior, invert=True))
    changes |= {
        "GPT-2": {"pre_tokenizer": byte_level(regex=True)},
        "prefix space": {"pre_tokenizer": byte_level(prefix=True, regex=True)},
        "each digit": words({"type": "Digits", "individual_digits": True}),
        "runs of digits": words({"type": "Digits", "individual_digits": False}),
        "replace": {"normalizer": replace({"Regex": " {2,}"}, " ")},
        "ignore merges": {"pre_tokenizer": byte_level(regex=True), "model": {"ignore_merges": True, "merges": []}},
        "added tokens": {"added_tokens": odd, "normalizer": {"type": "NFD"}},
        "post-processors": {"post_processor": sequence("processors", byte_level(), around(["<s>"], ["</s>"]))},
    }
    pieces: dict[str, Json] = {
        "SentencePiece": {},
        "SentencePiece with added tokens": {"added_tokens": odd},
        "fused unknowns": {"model": {"byte_fallback": False}},
        "single unknowns": {"model": {"byte_fallback": False, "fuse_unk": False}},
    }
    for scheme, cut in (("first", False), ("always", True), ("never", False)):
        stage = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": cut}
        decoder = sequence("decoders", stage, {"type": "ByteFallback"})
        pieces[f"Metaspace {scheme}"] = {"normalizer": None, "pre_tokenizer": stage, "decoder": decoder}
    return {name: ("byte_level", c) for name, c in changes.items()} | {
        name: ("sentencepiece", c) for name, c in pieces.items()
    }


def digests(tokenizer: Tokenizer, samples: list[str]) -> str:
    """Hash each text's ids, their decoding, and the ids with the post-processor's, to four digits."""
    lines = []
    for text in samples:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        prompt = tokenizer.encode(text).ids
        if len(prompt) > len(ids) and prompt[:2] == ids[:1] * 2:
            prompt = prompt[1:]  # ours gives no second BOS
        lines.append(f"{ids} {prompt} ".replace(",", "") + tokenizer.decode(ids, skip_special_tokens=False))
    return "".join(hashlib.sha256(line.encode()).hexdigest()[:4] for line in lines)


def oracle() -> None:
    samples = texts()
    files = {"byte_level": train_byte_level(), "sentencepiece": train_sentencepiece()}
    for name, spec in files.items():
        write_json(TESTDATA / f"{name}.json", spec)
    cases = {}
    for name, (base, changes) in variants().items():
        spec = files[base] | changes | {"model": files[base]["model"] | changes.get("model", {})}
        cases[name] = {
            "base": base,
            "changes": changes,
            "digests": digests(Tokenizer.from_str(json.dumps(spec)), samples),
        }
    paths = {path.name: str(path) for path in sorted(SHARED.glob("*.tokenizer.json"))}
    if not paths:
        raise SystemExit(f"no tokenizers in {SHARED}")
    paths |= {model: hf_hub_download(model, "tokenizer.json", local_files_only=True) for model in MODELS}
    public = {name: digests(Tokenizer.from_file(path), samples) for name, path in paths.items()}
    write_json(TESTDATA / "oracle.json", {"texts": samples, "variants": cases, "public": public})


if __name__ == "__main__":
    tiny()
    oracle()
