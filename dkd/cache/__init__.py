"""Stores the teacher's outputs as WebDataset shards, and reads them back.

- The format: `format` describes a column's folder, `fingerprint` says whether it is current, and `upgrade` and
  `faults` deal with what earlier releases wrote.
- Finding a cache: `layout` and `versions` choose a recipe's folder and version, `changes` says how a version differs
  from the present data, and `neighbours` lists the caches near it.
- Reusing: `earlier` finds the nearby columns of the same teacher, `keys` matches inputs with theirs, and `reuse` takes
  their outputs. `linking` links whole columns.
- Building: `build` is the job, `processing` runs a column over its records, and `writer` and `shard` write the files.
- Reading: `reader` reads one column and `joined` several, from a folder, a `remote` URL or a `staging` copy. `stored`
  is a task's view of a column, and `inspection` and `examples` serve `dkd inspect`.
- Tidying: `notes` say who uses a cache, and `files` says which of its files dkd wrote, and removes them.
"""
