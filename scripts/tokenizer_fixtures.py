"""Train the small tokenizers under tokenizer/testdata, and record what tokenizers and tiktoken make of texts.

    python scripts/tokenizer_fixtures.py

It also records hashes for the public tokenizers in ../shared/data, and for those of two models on the Hugging Face hub.
"""

import base64
import hashlib
import itertools
import json
import random
import re
from pathlib import Path
from typing import Any

import tiktoken
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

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


def train_byte_level(samples: list[str]) -> Json:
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
    tokenizer.train_from_iterator(samples, trainer)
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

    def cased(but: str, suffix: str = short + "?", digits: str = "{1,3}") -> str:
        upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
        return rf"{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}|\p{{N}}{digits}"

    return {
        "Qwen": [rf"{short}|{lead}\p{{L}}+|\p{{N}}{signs}{rest}"],
        "Qwen3.5": [rf"{short}|{lead}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{rest}"],
        "Llama 3 and GLM": [rf"{short}|{lead}\p{{L}}+|\p{{N}}{{1,3}}{signs}{rest}"],
        "gpt-oss": [cased("") + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + rest],
        "Mistral and Nemotron": [cased("", suffix="", digits="") + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + rest],
        "Kimi": [r"[\p{Han}]+|" + cased(r"&&[^\p{Han}]") + signs + rest],
        "DeepSeek V2": [
            "[\r\n]",
            r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΣ-ϵϷ-ҁﬀ-ﬆＡ-Ｚａ-ｚ𐐀-𐑏𞤀-𞥃]+",  # a part of its list of cased letters
            r"\s?[!-/:-~！-／：-～‘-‟" "\u3000-。]+",
            r"\s+$",
            "[一-龥\u0800-一가-\ud7ff]+",
        ],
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
        "only the matches, after NFC": words(split(published_splits()["gpt-oss"][0], "Removed", invert=True))
        | {"normalizer": {"type": "NFC"}},
        "Laguna": words(split(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext"), split(published_splits()["Qwen"][0])),
        "no normalizers": {"normalizer": sequence("normalizers")},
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
        "Gemma 4": {
            "added_tokens": [added("<s>", "special"), added("\n"), added("\n\n"), added("▁▁"), added("\t")],
            "normalizer": replace({"String": " "}, "▁"),
            "pre_tokenizer": split(" ", "MergedWithPrevious") | {"pattern": {"String": " "}},
            "post_processor": around([], []),
            "decoder": sequence("decoders", replace({"String": "▁"}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}),
        },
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
    return hashes(lines)


def hashes(lines: list[str]) -> str:
    return "".join(hashlib.sha256(line.encode()).hexdigest()[:4] for line in lines)


# By their distance from the last rank.
KIMI_SPECIAL = {
    0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>", 10: "<|im_system|>",
    17: "<|im_middle|>", 254: "[UNK]", 255: "[PAD]",
}  # fmt: skip
KIMI_PLAIN = {
    11: "<|tool_calls_section_begin|>", 12: "<|tool_calls_section_end|>", 13: "<|tool_call_begin|>",
    14: "<|tool_call_argument_begin|>", 15: "<|tool_call_end|>", 22: "<think>", 23: "</think>",
}  # fmt: skip

KIMI_TEMPLATE = """{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}
    {{- '<|im_' + message.role.replace('tool', 'system') + '|>' + message.role + '<|im_middle|>' + message.content }}
    {%- for call in message.tool_calls %}
        {{- '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ call.id }}
        {{- '<|tool_call_argument_begin|>' + call.function.arguments | tojson }}<|tool_call_end|>
        {{- '<|tool_calls_section_end|>' if loop.last }}
    {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"""


def kimi_texts() -> list[list[tuple[str, int]]]:
    """Return texts as runs: Han beside other letters, reserved tokens, and lengths at which Kimi cuts."""
    rng = random.Random(2)
    pieces = ["你好", "々", "〇", "⺀", "𠀀", "a", "The", "'s", "カー", "\u0301", " ", "1", "。", "[EOS]", "<think>"]
    pieces += ["<|reserved_token_1202|>", "<|reserved_token_1197|>", "<|reserved_token_151643|>"]
    short = [[("".join(rng.choices(pieces, k=8)), 1)] for _ in range(40)]
    return [
        *short,
        [("x ", 1), ("the", 17_000)],
        [("é", 1), (" ", 25_001), ("the", 1)],
        [("\x1c", 1), ("123", 8_334)],
        [("你", 24_999), ("<|im_end|>", 1), ("the", 8_334)],
        [("é", 1), (" router", 57_200)],
    ]


def kimi_digests(ranks: dict[bytes, int], named: dict[int, str], samples: list[str]) -> str:
    """Encode as Kimi's class does under transformers, which finds the named tokens first."""
    ids = range(len(ranks), len(ranks) + 256)
    special = {named.get(i, f"<|reserved_token_{i}|>"): i for i in ids}
    pattern = published_splits()["Kimi"][0]
    encoding = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    lines = []
    for text in samples:
        tokens: list[int] = []
        for part in re.split(f"({'|'.join(map(re.escape, named.values()))})", text):
            for block in (part[i : i + 400_000] for i in range(0, len(part), 400_000)):
                runs = re.finditer(r"\s{25001,}|\S{25001,}", block)
                cuts = [0, *(i for run in runs for i in range(run.start() + 25_000, run.end(), 25_000)), len(block)]
                for start, end in itertools.pairwise(cuts):
                    tokens += encoding.encode(block[start:end], allowed_special="all")
        lines.append(f"{tokens} {tokens} ".replace(",", "") + encoding.decode(tokens))
    return hashes(lines)


def kimi(samples: list[str]) -> Json:
    """Write a model folder laid out as Kimi's, and return its part of the oracle."""
    runs = kimi_texts()
    samples = samples + ["".join(text * times for text, times in text_runs) for text_runs in runs]
    vocab = train_byte_level([text for text in samples if len(text) < 1000])["model"]["vocab"]
    byte = {char: b for b, char in bytes_to_unicode().items()}
    ranks = {bytes(byte[char] for char in name): i for i, name in enumerate(sorted(vocab, key=vocab.get)[3:])}
    named = {len(ranks) + i: name for i, name in (KIMI_SPECIAL | KIMI_PLAIN).items()}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {
            i: {"content": name, "special": name in KIMI_SPECIAL.values()} for i, name in sorted(named.items())
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": KIMI_TEMPLATE,
    }
    write_json(TESTDATA / "kimi" / "tokenizer_config.json", config)
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (TESTDATA / "kimi" / "tiktoken.model").write_bytes(b"".join(lines))
    entries = map(bytes.split, (SHARED / "qwen.tiktoken").read_bytes().splitlines())
    public = {base64.b64decode(token): int(rank) for token, rank in entries}
    return {
        "texts": [[{"text": text, "times": times} for text, times in text_runs] for text_runs in runs],
        "trained": kimi_digests(ranks, named, samples),
        "public": kimi_digests(public, {151645: "<|im_end|>"}, samples),
    }


def oracle() -> None:
    samples = texts()
    files = {"byte_level": train_byte_level(samples), "sentencepiece": train_sentencepiece()}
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
    paths |= {model: hf_hub_download(model, "tokenizer.json") for model in MODELS}
    public = {name: digests(Tokenizer.from_file(path), samples) for name, path in paths.items()}
    write_json(TESTDATA / "oracle.json", {"texts": samples, "variants": cases, "public": public, "kimi": kimi(samples)})


if __name__ == "__main__":
    tiny()
    oracle()
