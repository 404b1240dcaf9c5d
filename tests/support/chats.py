"""Tiny tokenizers, with chat templates in the styles of the well-known families."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<s>", "</s>", "<|open|>", "<|body|>", "<|close|>"]

_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
_TURN = "<|open|>{{ m.role }}\n{{ m.content }}<|close|>{{ '\\n' }}"
_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
_OTHERS = "{% for m in messages if m.role != 'system' %}"
_HEADED = (
    "<s>{% for m in messages %}<|open|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|close|>{% endfor %}"
)
_EACH = "{% for m in messages %}" + _TURN + "{% endfor %}"
_ANSWERS = "{% for m in messages %}{% if m.role != 'assistant' %}" + _TURN + "{% else %}<|open|>assistant\n"

#: Each style's template, and what it makes of an earlier answer and of the last one.
STYLES = {
    "chatml": (_EACH + _PROMPT, "{}<|close|>\n", "{}<|close|>\n"),
    "no generation prompt": (_EACH, "{}<|close|>\n", "{}<|close|>\n"),
    "generation tags": (
        _ANSWERS
        + "{% generation %}{{ m.content }}<|close|>{% endgeneration %}{{ '\\n' }}{% endif %}{% endfor %}",
        "{}<|close|>",
        "{}<|close|>",
    ),
    "llama 2": (
        _SYSTEM
        + _OTHERS
        + "{% if m.role == 'user' %}<s>[INST] {% if loop.first %}<<SYS>>{{ system }}<</SYS>>"
        "{% endif %}{{ m.content | trim }} [/INST]"
        "{% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}",
        " {} </s>",
        " {} </s>",
    ),
    "llama 3": (
        _HEADED + "{% if add_generation_prompt %}<|open|>assistant<|body|>\n\n{% endif %}",
        "{}<|close|>",
        "{}<|close|>",
    ),
    "llama 3, always prompting": (
        _HEADED + "<|open|>assistant<|body|>{{ '\\n\\n' }}",
        "{}<|close|>",
        "{}<|close|>",
    ),
    "mistral, whose system prompt moves": (
        _SYSTEM
        + "<s>"
        + _OTHERS
        + "{% if m.role == 'user' %}[INST] {% if loop.revindex < 3 %}{{ system }}\n\n"
        "{% endif %}{{ m.content }}[/INST]{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}",
        " {}</s>",
        " {}</s>",
    ),
    "gemma": (
        _SYSTEM + "<s>" + _OTHERS + "<|open|>{{ 'user' if m.role == 'user' else 'model' }}\n"
        "{{ system if loop.first }}{{ m.content | trim }}<|close|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>model\n{% endif %}",
        "{}<|close|>\n",
        "{}<|close|>\n",
    ),
    "phi, which ends the text": (
        _EACH + "{% if add_generation_prompt %}<|open|>assistant\n{% else %}</s>{% endif %}",
        "{}<|close|>\n",
        "{}<|close|>\n",
    ),
    "reasoning": (
        _ANSWERS
        + "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|close|>"
        "{% endif %}{% endfor %}" + _PROMPT,
        "{}<|close|>",
        "<think></think>{}<|close|>",
    ),
    "a prompt that opens the reasoning": (
        _EACH + "{% if add_generation_prompt %}<|open|>assistant\n<think>{% endif %}",
        "{}<|close|>\n",
        "{}<|close|>\n",
    ),
    "another token after the last answer": (
        _ANSWERS
        + "{{ m.content }}{{ '</s>' if loop.last else '<|close|>' }}{% endif %}{% endfor %}"
        + _PROMPT,
        "{}<|close|>",
        "{}</s>",
    ),
    "content in parts": (
        _EACH.replace("m.content", "m.content[0].text") + _PROMPT,
        "{}<|close|>\n",
        "{}<|close|>\n",
    ),
}
CHATML = STYLES["chatml"][0]
WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
)


def save_tokenizer(folder, template=CHATML):
    """Save a tokenizer with a token for each byte, and return it."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL[:-1], AddedToken(SPECIAL[-1], normalized=True, special=True)])
    backend.add_tokens(["<think>", "</think>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*texts, system=None):
    """Return messages in which the user and the assistant take turns."""
    first = [{"role": "system", "content": system}] if system else []
    return first + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
