"""The VisualBERT baseline (Li et al. 2019), which runs as stock `transformers` has it."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import VisualBertConfig, VisualBertForQuestionAnswering

from dkd.api import UserError, flops_per_token, load_config, load_model
from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.data.batch import PackedQuestions
from dkd.tasks.vqa.models.answer_layer import init_answer_layer
from dkd.tasks.vqa.models.backbones import check_feature_size
from dkd.tasks.vqa.models.base import Outputs, PassSize, frozen_part
from dkd.tasks.vqa.models.single_stream import SingleStreamNetwork, inherited_settings, load_bert
from dkd.tasks.vqa.models.text import padded_input_ids
from dkd.tasks.vqa.recipe import VqaStudentConfig


class VisualBertNetwork(SingleStreamNetwork):
    """Wraps a `VisualBertForQuestionAnswering`: one BERT over a question's tokens, followed by an image's regions."""

    @classmethod
    def from_settings(cls, settings: VqaStudentConfig, kind: FeatureKind, num_answers: int, tokenizer: Any) -> Self:
        if settings.checkpoint:
            model = _load_visualbert(settings.checkpoint, needs_head=False)
            check_feature_size(settings.checkpoint, model.config.visual_embedding_dim, kind)
            if model.config.vocab_size != len(tokenizer):
                raise UserError(
                    f"{settings.checkpoint} reads {model.config.vocab_size:,} pieces, and {settings.text_encoder} has "
                    f"{len(tokenizer):,}. Set student.text_encoder to the BERT that it was made from."
                )
        else:
            model = _visualbert_from_bert(load_bert(settings), kind)

        model.config.num_labels = model.num_labels = num_answers
        model.cls = nn.Linear(model.config.hidden_size, num_answers)
        init_answer_layer(model.cls)
        return cls(model)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(_load_visualbert(str(folder), needs_head=True))

    def frozen_modules(self, settings: VqaStudentConfig) -> list[nn.Module]:
        """Returns the modules that do not train. The pooler is unused, and what embeds the regions always trains."""
        bert = self.model.visual_bert
        embeddings = bert.embeddings
        text_embeddings = [embeddings.word_embeddings, embeddings.position_embeddings, embeddings.token_type_embeddings]
        return [bert.pooler, *frozen_part(text_embeddings, bert.encoder.layer, settings.text_layers_trained)]

    def encode_images(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """Returns the features as they are. VisualBERT reads no boxes, and reads an image only with its question."""
        return features.to(self.model.dtype)

    def forward(
        self,
        image_states: torch.Tensor,
        text: PackedQuestions,
        question_images: torch.Tensor,
        cached_text_states: torch.Tensor | None = None,
    ) -> Outputs:
        """Answers a batch of questions. The token before [SEP] plays the part that CLS has in LXMERT."""
        input_ids = padded_input_ids(text)  # [questions, length]
        attention_mask = text.packing.attention_mask.long()
        outputs = self.model(
            input_ids,
            attention_mask,
            visual_embeds=image_states[question_images],
            output_attentions=True,
            output_hidden_states=True,
        )

        num_questions, length = input_ids.shape
        rows = torch.arange(num_questions, device=input_ids.device)
        answer_positions = attention_mask.sum(dim=1) - 2  # [SEP] is at the length less 1.
        answer_states = outputs.hidden_states[-1][rows, answer_positions]  # [questions, width]
        # The regions follow the `length` text positions.
        attention_probs = outputs.attentions[-1][rows, :, answer_positions, length:]  # [questions, heads, regions]
        # The model gives only probabilities. Their logarithms serve as scores, from which a softmax restores their
        # ratios.
        attention_scores = attention_probs.detach().float().log()
        return Outputs(answer_states[:, None], attention_scores[:, None], outputs.logits)

    def flops(self, size: PassSize, *, has_cached_text_states: bool) -> int:
        bert = self.model.visual_bert
        num_regions = size.questions * size.regions_per_image
        total = num_regions * flops_per_token(bert.embeddings)
        total += (size.tokens + num_regions) * flops_per_token(bert.encoder)
        return total + size.questions * flops_per_token(self.model.cls)


def _load_visualbert(name: str, *, needs_head: bool) -> Any:
    """Loads a VisualBERT. Unless it `needs_head`, a checkpoint with no answer layer (`cls`) gets a random one."""
    role = "a VisualBERT"
    config = load_config(name, model_types=["visual_bert"], role=role)
    new_weights = None if needs_head else "cls."
    return load_model(VisualBertForQuestionAnswering, name, config=config, new=new_weights, role=role)


def _visualbert_from_bert(bert: Any, kind: FeatureKind) -> Any:
    """Starts a VisualBERT as its authors do: with a BERT's weights, and copies of its tables for the regions."""
    config = VisualBertConfig(visual_embedding_dim=kind.size, **inherited_settings(bert))
    model = VisualBertForQuestionAnswering(config)

    bert_weights = bert.state_dict()
    for table in ("token_type_embeddings", "position_embeddings"):
        bert_weights[f"embeddings.visual_{table}.weight"] = bert_weights[f"embeddings.{table}.weight"]
    model.visual_bert.load_state_dict(model.visual_bert.state_dict() | bert_weights)
    return model
