"""Small chat templates, each with the habits of one family's, and a tokenizer of bytes for any template."""

import re

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPECIAL = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|<(?:start|end)_of_\w+>|</s>|\[/?[A-Z_]{4,}\]|</?assistant>"
)
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

PLAIN = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|start|>assistant\n' if add_generation_prompt }}"
)
# It writes tools, and takes a call's arguments as an object.
TOOLS = (
    "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}"
    "</tool_call>{% endfor %}<|end|>\n{% endfor %}{{ '<|start|>assistant\n' if add_generation_prompt }}"
)
# The arguments must be text.
JSON_TEXT = TOOLS.replace("call.function.arguments | tojson", "'' + call.function.arguments")
# Only the last reply keeps its reasoning, and it ends with another token than an earlier one. So does a call.
CHANNELS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' and not messages[loop.index0 - 1].tool_calls %}{{ raise_exception('No call') }}{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' and loop.last and not add_generation_prompt %}"
    "{% if m.thinking %}<|thought|>{{ m.thinking }}<|end|>{% endif %}<|message|>{{ m.content }}<|return|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
# Nothing ends a turn but the start of the next.
NO_END = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ {'user': '<|user|>', 'system': '<|system|>', 'tool': '<|observation|>'}.get(m.role, '<|assistant|>') }}"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
# A tool's result stands inside the model's turn.
RESULT_IN_TURN = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}<result|>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<|result>' if m.tool_calls else '<turn|>\n' }}{% endif %}{% endfor %}"
    "{{ '<|turn>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
# The system prompt is written only into a question that ends the chat.
MOVING_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
# The prompt opens a thought, and each reply loses its own.
CUT_THOUGHTS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant\n<think>' if add_generation_prompt }}"
)
# With thinking off, the prompt has an empty thought that no reply has.
EMPTY_THOUGHT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ '<think></think>' if not enable_thinking }}{% endif %}"
)
# A further token ends the whole chat.
DOCUMENT_END = PLAIN + "{{ eos_token if not add_generation_prompt }}"
ALWAYS_PROMPTS = PLAIN.replace(" if add_generation_prompt", "")
NUMBERED = PLAIN.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}").replace(
    "assistant\n'", "assistant ' ~ (messages | length + 1) ~ '\n'"
)
PARTS = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
NO_TOKENS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)

BY_NAME = {name: template for name, template in dict(globals()).items() if name.isupper() and not name.startswith("_")}


def tokenizer_for(template):
    """Returns a tokenizer of bytes with the template's tokens. As in many a model, its EOS is none of those."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: token_id for token_id, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(_SPECIAL.findall(template))))
    backend.add_tokens([token for token in _ADDED if token in template])

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<BOS>", eos_token="<EOS>"
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text} | fields


def call(arguments, name="tide"):
    function = {"name": name, "arguments": arguments}
    return assistant("", tool_calls=[{"id": "a1b2c3d4e", "type": "function", "function": function}])


def result(text):
    return {"role": "tool", "name": "tide", "tool_call_id": "a1b2c3d4e", "content": text}


def tool(name="tide", argument="port"):
    parameters = {"type": "object", "properties": {argument: {"type": "string", "description": "Its name."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}
