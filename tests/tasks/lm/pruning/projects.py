"""The project on which pruning is tested, and the overrides that keep its runs short."""

import shutil

from dkd.tasks.lm import sample
from tests.tasks.lm.llama_cpp.students import AWKWARD_TEXTS, TOKENIZERS, save_student
from tests.tasks.lm.projects import LmProject

SHORT = ["student.layers=[]", "train.steps=6", "train.validate_every=6", "train.warmup_steps=0", "train.workers=0"]
SHORT += ["data.max_examples=48", "data.max_tokens=256"]
SHORT += ["score.max_new_tokens=6", "student.prune.examples=16", "train.score_before=false"]
PRUNED = [*SHORT, "student.prune.size=0.4", "student.prune.vocabulary=true"]
TINY = [*PRUNED, "student.quantize=q4_0"]
WORDS = " ".join(AWKWARD_TEXTS[:4]).split()


def new_project(root):
    """Returns the sample corpus with a teacher that has merges, and scored chats with words that training lacks."""
    project = LmProject(root)
    sample.write(project.data)
    shutil.rmtree(project.data / "teacher")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "tie_word_embeddings": True, "initializer_range": 0.1}
    save_student(
        project.data / "teacher", "llama", TOKENIZERS["smollm"](), bos_token_id=None, pad_token_id=None, **sizes
    )

    for offset, split in enumerate(("val", "test")):
        pairs = [(f"{split} {WORDS[index]}", " ".join(WORDS[index : index + 3])) for index in range(offset, 12, 2)]
        project.write_rows(f"{split}.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in pairs])
    return project
