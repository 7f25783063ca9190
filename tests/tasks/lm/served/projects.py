"""The project on which the tests of a served teacher run."""

from dkd.sdk.registry import load_task
from tests.tasks.lm.projects import LmProject
from tests.tasks.lm.served.servers import MODEL

_SERVED = (f"teacher.model={MODEL}", "teacher.replies.max_tokens=16")


def load_recipe(*overrides):
    return load_task("lm/smoke", [*_SERVED, "student.model=./student", *overrides]).recipe


class ServedProject(LmProject):
    """Has a server answer prompts with no replies. The student starts from the sample's tiny model."""

    def arguments(self, *overrides):
        student = f"student.model={self.data / 'teacher'}"
        short_run = ["train.steps=4", "train.warmup_steps=1", "train.validate_every=4", "data.test=[]"]
        return super().arguments(*_SERVED, student, *short_run, *overrides)

    def write_prompts(self, count):
        """Writes so many training prompts and 4 rows to validate on, and returns all their prompts."""
        prompts = [f"{number}+{number % 7}?" for number in range(count + 4)]
        self.write_rows("train.jsonl", [{"prompt": prompt} for prompt in prompts[:count]])
        self.write_rows("val.jsonl", [{"prompt": prompt, "completion": "It is 1."} for prompt in prompts[count:]])
        return prompts
