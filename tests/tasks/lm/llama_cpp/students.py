"""Saves tiny seeded students, each with its family's kind of tokenizer, chat template and end tokens."""

import io
from functools import cache

import sentencepiece
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.tokenization_utils_base import generate_merges

from dkd.api import save_model, save_tokenizer
from dkd.tasks.lm.loading import Description, auto_class
from tests.tasks.lm.families import tiny_model

AWKWARD_TEXTS = [
    "Hello world, it's what they'RE saying: we'll see!",
    " a space first,  two,   three,\ta tab and one last ",
    "lines\n\nand\r\nmore \n \n\n\n    indented",
    "1 22  333 4444 1234567 3.14159 x86   64",
    "naïve café, Straße, Ελληνικά, русский, 日本語のテキスト, नमस्ते",
    "🦙 👩‍👩‍👧 ½ \u00a0 ...!!! ''' ``` ______",
    '{"intent": "PlayMusic", "slots": {"year": "1999"}}',
    "aaaaaaa <think>so</think> <b>",
]
_VOCAB_SIZE = 520
_PADDING_ROWS = 7


def _template(turn, opening=""):
    """Returns a chat template. `turn` is a message's form, with ROLE and TEXT in it."""
    message = turn.replace("ROLE", "{{ message.role }}").replace("TEXT", "{{ message.content }}")
    request = turn.partition("TEXT")[0].replace("ROLE", "assistant")
    loop = "{% for message in messages %}" + message + "{% endfor %}"
    return opening + loop + "{% if add_generation_prompt %}" + request + "{% endif %}"


_CHATML = _template("<|im_start|>ROLE\nTEXT<|im_end|>\n")


def _wrap(backend, special_tokens, *, adds_bos=False, **settings):
    backend.add_special_tokens(special_tokens)
    backend.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    if adds_bos:
        bos = settings["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def byte_level_backend(*splits, **settings):
    """Trains a byte-level BPE. Its merges cross the ends of words, so that any other way to split gives other ids."""
    backend = Tokenizer(models.BPE(**settings))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=_VOCAB_SIZE, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*AWKWARD_TEXTS, *" ".join(AWKWARD_TEXTS).split(), "  ", " 3", " 6"] * 2, trainer)

    has_own_pattern = any(isinstance(split, pre_tokenizers.Split) for split in splits)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not has_own_pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


@cache
def _sentencepiece_vocabulary():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(AWKWARD_TEXTS[:4] * 2),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return {processor.id_to_piece(token_id): token_id for token_id in range(len(processor))}


def _sentencepiece_backend(stock_class=transformers.LlamaTokenizer, **settings):
    """Returns the pipeline that a stock class of `transformers` builds for a SentencePiece model."""
    vocabulary = _sentencepiece_vocabulary()
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    stock = stock_class(vocab=dict(vocabulary), merges=generate_merges(vocabulary), **special_tokens, **settings)
    return Tokenizer.from_str(stock.backend_tokenizer.to_str())


def _smollm():
    backend = byte_level_backend(pre_tokenizers.Digits(individual_digits=True))
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return _wrap(backend, special_tokens, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=_CHATML)


def _gpt2():
    """Has end tokens whose names llama.cpp does not know, and a template with variables that it does not set."""
    template = _template("ROLE{{ pad_token }}TEXT<over>", opening="{{ bos_token }}{{ strftime_now('%d %b %Y') }}\n")
    special_tokens = ["<done>", "<over>", "<gap>"]
    return _wrap(byte_level_backend(), special_tokens, eos_token="<done>", pad_token="<gap>", chat_template=template)


def _llama_3():
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
    date = "{% if date_string is not defined %}{% set date_string = '26 Jul 2024' %}{% endif %}{{ date_string }}"
    return _wrap(
        byte_level_backend(words, ignore_merges=True),
        ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        adds_bos=True,
        bos_token="<|begin_of_text|>",
        eos_token="<|end_of_text|>",
        chat_template=_template("<|start_header_id|>ROLE<|end_header_id|>\n\nTEXT<|eot_id|>", "{{ bos_token }}" + date),
    )


def _qwen():
    backend = byte_level_backend(pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"))
    backend.normalizer = normalizers.NFC()
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    # The first line is what `teacher.template_options` adds. llama-server would turn thinking on by itself.
    template = "{% set enable_thinking = false %}\n" + _CHATML
    template += "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    return _wrap(backend, special_tokens, eos_token="<|endoftext|>", chat_template=template)


def _gemma():
    backend = _sentencepiece_backend(transformers.GemmaTokenizer)
    backend.add_tokens([AddedToken(token, normalized=False) for token in ("\n", "\n\n", "▁▁", "<b>")])
    template = _template("<start_of_turn>ROLE\nTEXT<end_of_turn>\n", "{{ bos_token }}")
    special_tokens = ["<start_of_turn>", "<end_of_turn>"]
    return _wrap(backend, special_tokens, adds_bos=True, bos_token="<s>", eos_token="</s>", chat_template=template)


def _llama_2(backend):
    """Adds a start token to a text, but has a template that writes none, as TinyLlama does."""
    template = _template("[ROLE]\nTEXT{{ eos_token }}\n")
    return _wrap(backend, [], adds_bos=True, bos_token="<s>", eos_token="</s>", chat_template=template)


def _llama_2_as_published():
    backend = _sentencepiece_backend()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    return _llama_2(backend)


TOKENIZERS = {
    "smollm": _smollm,
    "gpt2": _gpt2,
    "llama-3": _llama_3,
    "qwen": _qwen,
    "gemma": _gemma,
    "llama-2": _llama_2_as_published,
    "llama-2-first": lambda: _llama_2(_sentencepiece_backend(legacy=False)),
    "llama-2-always": lambda: _llama_2(_sentencepiece_backend(legacy=True)),
}


def save_student(folder, family, tokenizer, *, as_chat=True, reads_images=False, **settings):
    """Saves a model of `tests/tasks/lm/families.py` as a run exports it, and returns the model."""
    vocab_size = len(tokenizer) + _PADDING_ROWS
    sizes = {"vocab_size": vocab_size, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny_model(family, **(sizes | {"hidden_size": 64, "eos_token_id": tokenizer.eos_token_id} | settings))
    if reads_images:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Gemma3Config(text_config=model.config, vision_config=vision, initializer_range=0.2)
        model = auto_class(config).from_config(config).eval()

    # Gains and biases start as constants, which would hide any that went to the wrong place.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
        # llama-server withholds a reply that is not UTF-8, so tokens that are parts of characters are made unlikely.
        for token_id in range(len(tokenizer)):
            if "\ufffd" in tokenizer.decode([token_id]):
                model.get_output_embeddings().weight[token_id] *= 0.1

    save_model(model, folder)
    save_tokenizer(tokenizer, folder)
    Description(as_chat=as_chat).save(folder)
    return model
