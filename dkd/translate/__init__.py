"""Runs translation models, under `transformers` or CTranslate2. It is a library that tasks may use.

- A student that dkd exported is run by a `LineTranslator`: `translator.Translator` or `ct2.Ct2Translator`.
- A pretrained teacher is run by `seq2seq.Seq2Seq`, with one of the searches in `search`.
- `stock_translator.StockTranslator` runs a pretrained model so that it can be scored beside a student.
- The other `ct2_` modules convert either kind to CTranslate2, and check the conversion.
"""
