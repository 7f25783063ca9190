"""Stores the teacher's outputs as WebDataset shards, and reads them back.

- The format: `format` describes a column's folder, `fingerprint` says whether it is current, and `upgrade` and
  `faults` deal with what earlier releases wrote.
- Finding a cache: `layout` and `placing` choose a recipe's folder, and `reuse` takes work from the caches beside it.
- Building: `build` is the job, `processing` runs a column over its records, and `writer` and `shard` write the files.
- Reading: `reader` reads one column and `joined` several, from a folder, a `remote` URL or a `staging` copy. `stored`
  is a task's view of a column, and `inspection` and `examples` serve `dkd inspect`.
"""
