"""Writes replies with stock `transformers` alone, one chat at a time, for the tests to hold dkd's against."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def stock_replies(folder, prompts, max_new_tokens):
    """Returns the text of a model's greedy reply to each chat, and whether the model ended it."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    padding_ids = list(range(len(tokenizer), model.config.vocab_size))  # These rows stand for no token.

    replies = []
    for prompt in prompts:
        input_ids = torch.tensor([tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]])
        output_ids = model.generate(
            input_ids, max_new_tokens=max_new_tokens, do_sample=False, suppress_tokens=padding_ids
        )
        reply_ids = output_ids[0, input_ids.shape[1] :].tolist()
        text = tokenizer.decode(reply_ids, skip_special_tokens=True).strip()
        replies.append((text, reply_ids[-1] == tokenizer.eos_token_id))
    return replies
