"""Cuts a small stock model out of a large one.

A task describes a model's `PruningAxis`es and its `PrunableLayers` in a `Prunable`. Then:

1. `measure_importance` scores every neuron, head, channel and layer on some data;
2. `candidate_shapes` lists a few shapes of the wanted size;
3. `cut_model` keeps the most important parts that fit a shape.

`TrimmedVocabulary` does the same for a tokenizer.
"""
