"""Declares the keys of the dictionaries that the VQA task passes around. Caches store most of them by these names.

Both aliases equal `dkd.api.Record`. That is not imported, because it would load torch, which `dkd score vqa` avoids.
"""

from typing import Any

ImageRecord = dict[str, Any]
"""One image with all of its questions. It has the keys of whichever columns of the cache were read.

| key                      | value                                                             | added by            |
|--------------------------|-------------------------------------------------------------------|---------------------|
| `image`                  | The image's key, as `ImageNames.key` gives it.                    | `RegionsColumn`     |
| `name`                   | The image's name, only where that differs from its key.           | `RegionsColumn`     |
| `width`, `height`        | The photograph's size in pixels.                                  | `RegionsColumn`     |
| `features`               | An array of [regions, feature size].                              | `RegionsColumn`     |
| `boxes`                  | An array of [regions, 4], as shares of the photograph's size.     | `RegionsColumn`     |
| `questions`              | A `QuestionRecord` for each question.                             | `QuestionsColumn`   |
| `text.LANGUAGE`          | Each question's text, or None where the language lacks it.        | `TextColumn`        |
| `teacher_answers`        | Each question's answer from the teacher, or None.                 | `TeacherColumn`     |
| `readings`               | What later caches need of the teacher's work: see `asking.py`.    | `TeacherColumn`     |
| `free_answers`           | The teacher's answers, in its own words, to a few questions.      | `FreeAnswersColumn` |
| `states_LANGUAGE_starts` | Each question's first row in the cached text states, and the end. | `TextStatesColumn`  |
| `path`                   | The photograph's path, if a teacher needs it. It is never stored. | `TeacherImages`     |

In a training `Sample`, the arrays are in `sample.arrays` and not in the record.

A record that `VqaData` reads straight from the corpus, with no cache, has three more keys:

| key     | value                                                                                       |
|---------|---------------------------------------------------------------------------------------------|
| `split` | The name of the record's split.                                                             |
| `kind`  | The fields of the regions' `FeatureKind`.                                                   |
| `found` | What `RegionSource.find` gave for the image. `VqaData.load_inputs` replaces it with arrays. |
"""

QuestionRecord = dict[str, Any]
"""What all the languages share of one question.

| key           | value                                                                                            |
|---------------|--------------------------------------------------------------------------------------------------|
| `id`          | The question's id, as its file has it.                                                           |
| `gold`        | The fields of its `Gold`, in order, or None if it has no gold answer. `stored_gold` reads this.  |
| `answer_type` | The data set's category for the question, such as `yes/no`, or None.                             |
| `language`    | The question's language. Only a question with no English version has this key.                   |
| `targets`     | Each gold answer's index in the answer list, with its score. Only a cached question has this key. |

A question whose `gold` is only the teacher's answer has `gold_is_teachers` too. That is never stored.
"""
