"""Any image-text-to-text model teaches through its answers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from dkd.tasks.vqa.metrics.accuracy import gold_from
from dkd.tasks.vqa.teachers.wording import describe_wording_mismatch
from tests.cache.test_large_teachers import assert_same_cache_from_a_disk
from tests.conftest import column
from tests.tasks.vqa.projects import UNCHECKED

WORDS = ["<unk>", "<pad>", "</s>", "<image>", "Red.", "Yes", "the circle", "left", "maybe", "is", "colour", "Where"]
TEMPLATE = "{% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}"
STUDENT = ["teacher.model=./llava", "student.checkpoint=seeded-blip", "teacher.prompt=Answer: {question}"]
STUDENT += [UNCHECKED]
OVERRIDES = [*STUDENT, "loss.cls=0", "loss.object=0", "train.steps=3", "data.languages=en", "data.zero_shot=[]"]


@pytest.fixture(autouse=True)
def llava(_own_folders):
    return save_llava()


def save_llava():
    """Saves a tiny random LLaVA that ends after one word in the folder `llava`, and returns it with its processor."""
    backend = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens={"image_token": "<image>"},
        unk_token="<unk>",
        pad_token="<pad>",
        eos_token="</s>",
    )
    image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="full",
        chat_template=TEMPLATE,
        num_additional_image_tokens=1,
    )

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **shape),
        text_config=transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=1.0, **shape),
        image_token_index=WORDS.index("<image>"),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    torch.manual_seed(1)
    model = transformers.LlavaForConditionalGeneration(config).eval()

    # It cannot write a special token, and every other token ends its answer.
    special_ids = list(range(4))
    word_ids = list(range(4, len(WORDS)))
    model.generation_config.update(
        eos_token_id=word_ids, pad_token_id=WORDS.index("<pad>"), suppress_tokens=special_ids
    )

    model.save_pretrained("llava")
    processor.save_pretrained("llava")
    return model, processor


def test_the_cache_has_the_stock_models_answers_in_the_lists_spelling_from_one_look_at_each_image(
    blip, llava, monkeypatch
):
    looks = []
    forward = transformers.CLIPVisionModel.forward

    def recording_forward(self, *args, **kwargs):
        looks.append(self)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(transformers.CLIPVisionModel, "forward", recording_forward)
    blip("run", *OVERRIDES, "cache.teacher_records=0").ok()
    assert 32 <= len(looks) <= 32 + 12  # Each of the 12 scored images has a wrong image, which may be in another shard.
    (model, processor) = llava
    listed = json.loads((blip.output / "model/answers.json").read_text())
    given = set()
    for record in blip.records("train", *OVERRIDES):
        photograph = Image.open(blip.data / f"images/{record['image']}.png")
        for question, answer, logits in zip(
            record["text.en"], record["teacher_answers"], record["logits"], strict=True
        ):
            inputs = processor(text=f"<image> Answer: {question} ", images=[photograph], return_tensors="pt")
            word = WORDS[model.generate(**inputs, max_new_tokens=1)[0, -1]]
            assert answer == word.lower().strip(".").removeprefix("the ")
            assert torch.tensor(logits).float().sigmoid().tolist() == [candidate == answer for candidate in listed]
            given.add(answer)
    assert given & set(listed) and given - set(listed)
    assert all(column(blip.output, "pred"))


def test_a_question_may_hold_the_image_token_and_another_chat_template_makes_the_cache_stale(blip):
    rows = blip.rows("train.en.jsonl")
    blip.write_rows("train.en.jsonl", [rows[0] | {"question": "What is <image> for?"}, *rows[1:]])
    blip("cache", *OVERRIDES).ok()
    Path("llava/chat_template.jinja").write_text(f"{TEMPLATE} is")
    report = blip("cache", *OVERRIDES).ok().err
    assert "the content of teacher.model has changed" in report
    assert "reused 0, computed 176" in report


def test_a_term_with_no_output_is_refused_before_any_work(blip):
    blip("cache", "teacher.model=./llava").refused("Set student.checkpoint=Salesforce/blip-vqa-base, loss.cls=0")
    blip("cache", *STUDENT).refused("loss.cls and loss.object")
    transformers.BertConfig().save_pretrained("llava")
    blip("cache", *OVERRIDES).refused("is a bert. Set teacher.model to an LXMERT, a BLIP or an image-text-to-text")
    assert not blip.cache.exists()


def test_it_can_be_read_from_a_disk(blip):
    assert_same_cache_from_a_disk(blip, *OVERRIDES)


def test_gold_answers_in_another_language_than_the_teachers_are_refused_before_its_work(blip):
    rows = blip.rows("train.en.jsonl")
    blip.write_rows("train.en.jsonl", [row | {"answer": ["ja", "nein"][row["id"] % 2]} for row in rows])
    checked = [*OVERRIDES, "teacher.check_accuracy=true"]
    blip("run", *checked).refused("the gold answer to 0 of", "another language", "loss.pred=0")
    assert not list(blip.cache.glob("teacher-*/*.tar"))


@pytest.mark.parametrize(
    ("pairs", "rival"),
    [
        ({("yes", "yes"): 8, ("no", "yes"): 4, ("no", "no"): 5, ("couch", "sofa"): 3, ("red", "blue"): 20}, None),
        ({("yes", "ja"): 8, ("no", "nein"): 5, ("2", "2"): 20}, "'yes' for 'ja', and 'no' for 'nein'"),
        ({("yes", "True"): 4, ("dog", "dog"): 9}, "'yes' for 'true'"),
        ({("dog", "Hund"): 1, ("cat", "Katze"): 1}, None),
    ],
)
def test_a_teacher_that_is_often_right_may_still_have_rival_words(pairs, rival):
    answers, words = zip(*(pair for pair, times in pairs.items() for _ in range(times)), strict=True)
    golds = [gold_from([word]) for word in words]
    mismatch = describe_wording_mismatch(answers, golds, all_golds=[*golds, gold_from(["red"])])
    assert rival in mismatch if rival else mismatch is None
