import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from dkd.errors import UserError
from dkd.sdk.models.exports import Export, resolve_model
from dkd.sdk.models.hub import Model, NotDownloaded, digest_of_models, digests_across_releases
from dkd.sdk.models.loading import load_config, load_generation_config, load_model, load_tokenizer, source_of_model


@pytest.fixture
def bert(tmp_path):
    """Saves a tiny BERT with no pooler, whose tokenizer was last used with padding and truncation."""
    folder = tmp_path / "bert"
    config = transformers.BertConfig(
        vocab_size=2, hidden_size=8, num_hidden_layers=2, num_attention_heads=1, intermediate_size=8
    )
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)

    backend = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1}, unk_token="[PAD]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    tokenizer("a", padding="max_length", truncation=True, max_length=2)
    tokenizer.save_pretrained(folder)
    return folder


def test_missing_weights_are_refused_unless_they_are_new(bert):
    with pytest.raises(UserError, match=r"as an encoder \(its weights lack pooler"):
        load_model(transformers.BertModel, bert, role="an encoder")
    assert load_model(transformers.BertModel, bert, new="pooler").pooler is not None
    assert load_model(transformers.BertModel, bert, model_kwargs={"add_pooling_layer": False}).pooler is None


def test_a_model_takes_a_changed_config_and_other_weights(bert):
    config = load_config(bert, num_hidden_layers=1)
    weights = transformers.BertModel(config).state_dict()
    model = load_model(transformers.BertModel, bert, config=config, state_dict=weights)
    torch.testing.assert_close(model.state_dict(), weights)

    with pytest.raises(TypeError, match="both a config and settings"):
        load_model(transformers.BertModel, bert, config=config, hidden_dropout_prob=0)


def test_a_config_of_another_type_is_refused(bert):
    assert load_config(bert, model_types=["bert"]).model_type == "bert"
    with pytest.raises(UserError, match=r"as an LXMERT \(it is a bert\)"):
        load_config(bert, model_types=["lxmert"], role="an LXMERT")
    with pytest.raises(UserError, match="it is a bert, and none of t5, marian"):
        load_config(bert, model_types=["t5", "marian"])


def test_generation_settings_come_from_their_file_or_else_from_the_config(bert):
    assert load_generation_config(bert).pad_token_id == 0
    transformers.GenerationConfig(pad_token_id=1).save_pretrained(bert)
    assert load_generation_config(bert).pad_token_id == 1


def test_a_tokenizer_forgets_the_settings_of_its_last_call(bert):
    backend = load_tokenizer(bert).backend_tokenizer
    assert [len(backend.encode(text)) for text in ("a", "a a a")] == [1, 3]


def test_only_the_digest_of_several_models_covers_chat_templates(bert):
    model = Model(str(bert))
    source_before = model.source(required=True)
    digest_before = digest_of_models([model], required=True)
    assert source_of_model(model.name, required=True).digest == digest_before

    (bert / "chat_template.jinja").write_text("{{ messages }}")
    assert model.source(required=True) == source_before
    assert digest_of_models([model], required=True) != digest_before

    absent = Model(str(bert / "absent"))
    assert digest_of_models([model, absent], required=False) is None
    with pytest.raises(NotDownloaded):
        absent.locate()


def test_earlier_releases_digested_more_files(bert):
    model = Model(str(bert))
    digest_before = model.source(required=True).digest
    (bert / "trainer_state.json").write_text("{}")
    current, earlier = digests_across_releases(lambda: model.source(required=True).digest)
    assert current == digest_before != earlier


def test_a_run_stands_for_its_export(tmp_path):
    class Description(Export):
        task: str = "tagging"

    export = Export.folder_in(tmp_path)
    export.mkdir()
    assert not Export.exists_in(export)
    Description().save(export)

    assert Export.find(tmp_path) == Export.find(export) == export
    assert Description.of(export).task == "tagging"
    assert resolve_model(str(tmp_path)) == str(export.resolve())
    assert resolve_model("lab/model") == "lab/model"
