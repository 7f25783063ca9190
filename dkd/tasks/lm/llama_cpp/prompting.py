"""Works out how llama.cpp must build a prompt and end a reply, for both to be as they were in training."""

from dataclasses import dataclass
from typing import Any

import gguf

from dkd.tasks.lm.llama_cpp.errors import Unwritable
from dkd.tasks.lm.llama_cpp.vocabulary import SpacePrefix, Vocabulary
from dkd.tasks.lm.messages import ASSISTANT, USER
from dkd.tasks.lm.template import Chat, ChatTemplate, TemplateRefusal, jinja_assignment, pattern_for_tokens
from dkd.tasks.lm.tokens import Encoder

_PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
"""Joins a request's texts, as training does with no template. Given none, llama.cpp would use ChatML."""
_PROBE = Chat([{"role": role, "content": "Hello"} for role in (USER, ASSISTANT, USER)])
_DATE_VARIABLES = ("date_string", "datetime")
_END_TOKENS_KNOWN_BY_NAME = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
)
"""llama.cpp stops at each of these, whatever the file says."""
_END_TOKEN_KEYS = (gguf.Keys.Tokenizer.EOS_ID, gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID)


@dataclass(frozen=True)
class Prompting:
    """The chat templates of a GGUF file, and the tokens that llama.cpp puts around a prompt and stops at."""

    templates: dict[str, str]
    """The Jinja source of each template, by its name."""
    token_ids: dict[str, int]
    """The ids of the start token and the end tokens, by their keys in the file."""
    adds_bos: bool
    adds_space: bool
    """Whether llama.cpp puts a space at the start of a text, and after each added token."""

    @classmethod
    def of(cls, encoder: Encoder, vocabulary: Vocabulary) -> "Prompting":
        """Returns what gives llama.cpp the prompts of this encoder, or raises `Unwritable`."""
        tokenizer = encoder.tokenizer
        token_ids = _end_token_ids(encoder, vocabulary)
        # llama.cpp takes an ordinary token for the start token if the file names none.
        has_bos = tokenizer.bos_token_id is not None
        eos_token_id = token_ids[gguf.Keys.Tokenizer.EOS_ID]
        token_ids[gguf.Keys.Tokenizer.BOS_ID] = tokenizer.bos_token_id if has_bos else eos_token_id

        added_ids = tokenizer("")["input_ids"]
        adds_bos = added_ids == [tokenizer.bos_token_id]
        if not (encoder.template and encoder.settings.as_chat):
            if added_ids and not adds_bos:
                raise Unwritable(f"its tokenizer adds {tokenizer.convert_ids_to_tokens(added_ids)} to every prompt")
            adds_space = vocabulary.space_prefix != SpacePrefix.NOWHERE
            return cls({"default": _PLAIN_TEMPLATE}, token_ids, adds_bos, adds_space)

        try:
            prompt = encoder.template.render(_PROBE, as_prompt=True)
        except TemplateRefusal as refusal:
            raise Unwritable(f"its chat template refuses a plain chat ({refusal})") from None
        # In training, a chat has a start token only if its template writes one. llama.cpp never doubles that one.
        adds_bos = adds_bos and prompt.startswith(tokenizer.bos_token)
        adds_space, opening = _spacing(prompt, tokenizer, vocabulary.space_prefix)
        return cls(_templates(encoder.template, opening), token_ids, adds_bos, adds_space)

    def write_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Adds the templates and the special tokens to a file's header."""
        writer.add_chat_template([{"name": name, "template": source} for name, source in self.templates.items()])
        for key, token_id in self.token_ids.items():
            writer.add_uint32(key, token_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(self.adds_space)
        # A student is scored on its greedy replies. llama.cpp would otherwise sample, at a temperature of 0.8.
        writer.add_sampling_temp(0.0)


def _end_token_ids(encoder: Encoder, vocabulary: Vocabulary) -> dict[str, int]:
    """Shares out the stop tokens among the file's three keys for them. Any others must be known to llama.cpp."""
    stop_token_ids = [token_id for token_id in encoder.stop_token_ids if token_id < len(vocabulary.tokens)]
    if not stop_token_ids:
        raise Unwritable("it has no token that ends a reply")

    # The tokenizer's own end token comes first, since llama.cpp gives the first to the template as `eos_token`.
    eos_token_id = encoder.tokenizer.eos_token_id
    first_id = eos_token_id if eos_token_id in stop_token_ids else stop_token_ids[0]
    known_ids = []
    unknown_ids = []
    for token_id in stop_token_ids:
        if token_id == first_id:
            continue
        if vocabulary.tokens[token_id] in _END_TOKENS_KNOWN_BY_NAME:
            known_ids.append(token_id)
        else:
            unknown_ids.append(token_id)

    if 1 + len(unknown_ids) > len(_END_TOKEN_KEYS):
        tokens = [vocabulary.tokens[token_id] for token_id in (first_id, *unknown_ids)]
        raise Unwritable(f"it stops at {', '.join(tokens)}, and a GGUF file can name only three end tokens")
    return dict(zip(_END_TOKEN_KEYS, [first_id, *unknown_ids, *known_ids], strict=False))


def _spacing(prompt: str, tokenizer: Any, space_prefix: SpacePrefix) -> tuple[bool, str]:
    """Returns whether llama.cpp should add spaces to such a prompt, and what the template must open with instead.

    llama.cpp adds a space before every segment of text, or before none.
    """
    if space_prefix in (SpacePrefix.NOWHERE, SpacePrefix.EVERY_SEGMENT):
        return space_prefix == SpacePrefix.EVERY_SEGMENT, ""

    segments = pattern_for_tokens(tokenizer.get_added_vocab()).split(prompt)
    if space_prefix == SpacePrefix.START_OF_TEXT:
        lacks_space = bool(segments[0]) and not segments[0].startswith(" ")
        return False, "{{ ' ' }}" if lacks_space else ""

    if any(segment.startswith(" ") for segment in segments):
        raise Unwritable("its chat template has a space after a special token, which llama.cpp would double")
    return True, ""


def _templates(template: ChatTemplate, opening: str) -> dict[str, str]:
    """Returns the templates as they were rendered in training, each with `opening` before it.

    `transformers` gives a template every special token as a variable. llama.cpp gives it only a start token and an end
    token, even where the tokenizer has none, so the template sets the others itself. llama.cpp also gives it today's
    date, which training did not, so the template unsets that.
    """
    special_tokens = template.tokenizer.special_tokens_map
    variables = {name: "" for name in ("bos_token", "eos_token") if name not in special_tokens}
    variables |= {name: token for name, token in special_tokens.items() if name not in ("bos_token", "eos_token")}

    assignments = ""
    for name, value in variables.items():
        if template.mentions(name):
            assignments += jinja_assignment(name, value)
    for name in _DATE_VARIABLES:
        if template.mentions(name):
            assignments += f"{{% set {name} = undefined %}}\n"

    templates = {"default": template.sources[False]}
    if template.sources[True] != templates["default"]:
        templates["tool_use"] = template.sources[True]
    return {name: assignments + opening + source for name, source in templates.items()}
