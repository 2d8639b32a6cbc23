"""Train the small tokenizers under tokenizer/testdata.

    python scripts/tokenizer_fixtures.py
"""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

TESTDATA = Path(__file__).parent.parent / "tokenizer" / "testdata"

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
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in ("<think>", "</think>", "<tool_call>", "</tool_call>")])
    write_json(TESTDATA / "tiny" / "tokenizer.json", json.loads(tokenizer.to_str()))
    write_json(TESTDATA / "tiny" / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": TINY_TEMPLATE})


if __name__ == "__main__":
    tiny()
