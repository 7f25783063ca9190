"""Has a model write text for many prompts, for a column or as predictions.

- `batches.generate_in_batches` sorts prompts by length, batches and pads them, and returns the outputs in order.
- `outputs.Generation` is what was written for one prompt, and says whether it was cut.
- `distinct.generate_once_per_text` generates for each distinct text of a column's records only once.
- `budget.ValidationBatch` chooses the batches of a validation for which a student writes.
- `sample.Sampler` chooses the records of a large split for which models write in the final scores.

Only `batches` imports torch, so another runtime, such as CTranslate2, can use the rest and still start at once.
"""
